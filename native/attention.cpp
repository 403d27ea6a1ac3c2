// The operator Attention: it checks its operands, finds the keys that masks hide, and shares out the heads.
#include "attention.h"

#include <cstring>

#include "operators.h"
#include "padding.h"
#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kEnoughHeads = 24;
constexpr int64_t kFewQueries = 4 * kQueryRows;

struct Operands {
  Operand queries, keys, values;
  Bias bias;
  Sizes lengths;  // Of each sequence's queries, without their padding.
  float* result;
};

class Attention : public Kernel {
 public:
  Attention(const Attributes& attributes, Precision precision)
      : precision_(precision),
        heads_(attributes.integer("heads", 1, kLargestHead)),
        key_heads_(attributes.integer("key_heads", 1, kLargestHead)),
        size_(attributes.integer("size", 1, kLargestHead)),
        value_size_(attributes.integer("value_size", 1, kLargestHead)),
        offsets_(attributes.integers("offsets", 3, 0)),
        scale_(attributes.number("scale")),
        is_guarded_(attributes.integer("guarded", 0, 1)) {
    require(heads_ % key_heads_ == 0, "the keys' heads do not divide the queries' heads");
  }

  void run(const Call& call) const override {
    const Operands operands = read_operands(call);
    const int64_t batch = static_cast<int64_t>(operands.lengths.size()), packs = batch * key_heads_;
    const int64_t queries = operands.queries.length, keys = operands.keys.length;
    if (!batch || !queries) return;
    if (!keys) {
      std::memset(operands.result, 0, static_cast<size_t>(batch * queries * heads_ * value_size_) * 4);
      return;
    }
    const double work = static_cast<double>(batch * heads_ * (size_ + value_size_)) *
                        static_cast<double>((queries + kQueryRows) * keys) / 8;
    const int64_t bytes = packed_bytes(precision_, keys, size_, value_size_);
    const int64_t blocks = divide_up(queries, kQueryRows), group = heads_ / key_heads_;
    if (packs >= kEnoughHeads || queries <= kFewQueries) {
      call.share(packs, work, [&](int64_t number) {
        const PackedHead head = pack(operands, number, scratch(Use::kOuter, bytes));
        for (int64_t block = 0; block < group * blocks; block++) attend(operands, head, number, block, blocks);
      });
      return;
    }
    // Few long heads: all threads work on each.
    uint8_t* memory = scratch(Use::kOuter, packs * bytes);
    PackedHead heads[kEnoughHeads];
    call.share(packs, work, [&](int64_t number) { heads[number] = pack(operands, number, memory + number * bytes); });
    call.share(packs * group * blocks, work, [&](int64_t task) {
      const int64_t number = task / (group * blocks);
      attend(operands, heads[number], number, task % (group * blocks), blocks);
    });
  }

 private:
  Operands read_operands(const Call& call) const {
    const Tensor queries = call.input(0), keys = call.input(1), values = call.input(2);
    const int64_t batch = queries.shape.empty() ? 0 : queries.shape[0];
    Operands operands{};
    operands.queries = read_operand(queries, batch, offsets_[0], heads_ * size_);
    operands.keys = read_operand(keys, batch, offsets_[1], key_heads_ * size_);
    operands.values = read_operand(values, batch, offsets_[2], key_heads_ * value_size_);
    require(operands.keys.length == operands.values.length, "there must be a value for each key");
    const int64_t length = queries.shape[1];
    operands.bias = read_bias(call.input(3), {batch, heads_, length, operands.keys.length});
    operands.lengths = live_lengths(call.input(4, Element::kInt64), batch, length);
    operands.result = call.output(0, {batch, length, heads_ * value_size_});
    return operands;
  }

  // `number` counts the keys' heads through the batch.
  PackedHead pack(const Operands& operands, int64_t number, uint8_t* memory) const {
    const int64_t sequence = number / key_heads_, key_head = number % key_heads_, group = heads_ / key_heads_;
    const int64_t rows = operands.lengths[static_cast<size_t>(sequence)];
    int64_t keys = 1;
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
      const float* bias = operands.bias.at(sequence, head, 0);
      keys = most(keys, count_seen(bias, operands.bias.row_stride, rows, operands.keys.length));
    }
    const PackedHead head = lay_out_head(precision_, keys, size_, value_size_, memory);
    path_.pack_head(head, operands.keys.at(sequence, 0, key_head * size_), operands.keys.stride,
                    operands.values.at(sequence, 0, key_head * value_size_), operands.values.stride);
    return head;
  }

  // `block` counts through the queries of all the heads that share these keys, which have `blocks` each.
  void attend(const Operands& operands, const PackedHead& packed, int64_t number, int64_t block, int64_t blocks) const {
    const int64_t sequence = number / key_heads_, head = number % key_heads_ * (heads_ / key_heads_) + block / blocks;
    const int64_t length = operands.queries.length, first = block % blocks * kQueryRows, width = heads_ * value_size_;
    const int64_t rows = least(kQueryRows, length - first);
    const int64_t live = most(0, least(rows, operands.lengths[static_cast<size_t>(sequence)] - first));
    float* result = operands.result + (sequence * length + first) * width + head * value_size_;
    for (int64_t row = live; row < rows; row++)
      std::memset(result + row * width, 0, static_cast<size_t>(value_size_) * 4);
    if (!live) return;
    const float* bias = operands.bias.at(sequence, head, first);
    const int64_t keys = count_seen(bias, operands.bias.row_stride, live, packed.length);
    path_.attend(packed, {operands.queries.at(sequence, first, head * size_), live, operands.queries.stride, keys,
                          scale_, bias, operands.bias.row_stride, is_guarded_, result, width});
  }

  const Path& path_ = choose_path();
  const Precision precision_;
  const int64_t heads_, key_heads_, size_, value_size_;
  const Sizes offsets_;
  const float scale_;
  const bool is_guarded_;
};

int64_t key_bytes(Precision precision, int64_t keys, int64_t size) {
  return divide_up(keys, kPanel) * count_steps(size, precision) * kLine;
}

int64_t value_bytes(Precision precision, int64_t keys, int64_t size) {
  return divide_up(size, kPanel) * count_steps(keys, precision) * kLine;
}

}  // namespace

Operand read_operand(const Tensor& tensor, int64_t batch, int64_t offset, int64_t channels) {
  require(tensor.shape.size() == 3, "queries, keys and values must have three axes");
  require(tensor.shape[0] == batch, "queries, keys and values must have the same batch size");
  require(offset + channels <= tensor.shape[2], "an operand has too few channels for its heads");
  return {tensor.size ? tensor.as<float>() + offset : nullptr, tensor.shape[1], tensor.shape[2]};
}

Bias read_bias(const Tensor& bias, const Sizes& scores) {
  if (bias.shape.empty()) {
    require(*bias.as<float>() == 0, "a scalar bias must be zero");
    return {};
  }
  require(bias.shape.size() == 4 && bias.shape[3] == scores[3], "the bias must have four axes, and the keys' last");
  int64_t strides[3], stride = scores[3];
  for (size_t axis = 3; axis--; stride *= bias.shape[axis]) {
    require(bias.shape[axis] == 1 || bias.shape[axis] == scores[axis], "the bias does not fit the scores");
    strides[axis] = bias.shape[axis] == 1 ? 0 : stride;
  }
  return {bias.as<float>(), strides[0], strides[1], strides[2]};
}

int64_t count_seen(const float* bias, int64_t stride, int64_t rows, int64_t keys) {
  if (!bias) return keys;
  int64_t seen = 1;
  for (int64_t row = 0; row < (stride ? rows : 1) && seen < keys; row++, bias += stride) {
    int64_t end = keys;
    while (end && bias[end - 1] <= kHidden) end--;
    seen = most(seen, end ? end : keys);
  }
  return seen;
}

int64_t packed_bytes(Precision precision, int64_t keys, int64_t size, int64_t value_size) {
  const int64_t scales = round_up(keys, kPanel) + round_up(value_size, kPanel);
  return key_bytes(precision, keys, size) + value_bytes(precision, keys, value_size) + 4 * scales;
}

PackedHead lay_out_head(Precision precision, int64_t keys, int64_t size, int64_t value_size, uint8_t* memory) {
  uint8_t* values = memory + key_bytes(precision, keys, size);
  auto* scales = reinterpret_cast<float*>(values + value_bytes(precision, keys, value_size));
  return {precision, keys, size, value_size, memory, values, scales, scales + round_up(keys, kPanel)};
}

Kernel* make_attention(const Attributes& attributes, Precision precision) {
  return new Attention(attributes, precision);
}

}  // namespace modelport
