// The operators CacheWrite and CacheAttention. A KV cache is [batch, heads, capacity, size], filled from its start.
#include <cstring>

#include "cached_attention.h"
#include "operators.h"
#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kFewQueries = 4;  // More pay for packing the keys and values.
constexpr int64_t kLeastPart = 64, kMostParts = 8;

int64_t count_parts(int64_t keys) {
  return keys < kLeastPart ? 1 : least(kMostParts, 2 * divide_up(keys, 8 * kLeastPart));
}

struct Caches {
  Tensor keys, values;
  int64_t batch, heads, capacity, size, value_size, item_bytes;

  int64_t offset(int64_t head, int64_t row, int64_t width) const {
    return (head * capacity + row) * width * item_bytes;
  }
};

Caches read_caches(const Call& call, size_t index, Precision precision) {
  Tensor keys = call.input(index, cache_type(precision)), values = call.input(index + 1, cache_type(precision));
  const Sizes shape = keys.shape;
  require(shape.size() == 4 && values.shape.size() == 4, "a KV cache must have four axes");
  const int64_t value_size = values.shape[3];
  require(values.shape == Sizes{shape[0], shape[1], shape[2], value_size},
          "the KV cache must have a value for each key");
  require(shape[1] && shape[3] && value_size && most(shape[3], value_size) <= kLargestHead, "a head is misshapen");
  return {std::move(keys), std::move(values), shape[0],   shape[1],
          shape[2],        shape[3],          value_size, item_bytes(precision)};
}

int64_t read_count(const Call& call, size_t index, int64_t largest) {
  const Tensor count = call.input(index, Element::kInt64);
  require(count.size == 1 && *count.as<int64_t>() >= 0 && *count.as<int64_t>() <= largest, "the KV cache is too small");
  return *count.as<int64_t>();
}

class CacheWrite : public Kernel {
 public:
  CacheWrite(const Attributes& attributes, Precision precision)
      : precision_(precision), offsets_(attributes.integers("offsets", 2, 0)) {}

  void run(const Call& call) const override {
    const Caches caches = read_caches(call, 4, precision_);
    const Operand keys = read_operand(call.input(0), caches.batch, offsets_[0], caches.heads * caches.size);
    const Operand values = read_operand(call.input(1), caches.batch, offsets_[1], caches.heads * caches.value_size);
    require(keys.length == values.length, "there must be a value for each key");
    const Rotary rotary(call, 2, caches.batch, keys.length, caches.size);
    const int64_t filled = read_count(call, 6, caches.capacity - keys.length);
    uint8_t *key_cache = in_place(call, 0, caches.keys), *value_cache = in_place(call, 1, caches.values);

    const double work =
        static_cast<double>(caches.batch * caches.heads) * static_cast<double>(keys.length * caches.size);
    call.share(caches.batch * caches.heads, work / 4, [&](int64_t number) {
      const int64_t sequence = number / caches.heads, head = number % caches.heads;
      auto* turned = reinterpret_cast<float*>(scratch(Use::kInner, 4 * caches.size));
      for (int64_t row = 0; row < keys.length; row++) {
        path_.rotate(keys.at(sequence, row, head * caches.size), caches.size, rotary.at(sequence, row), turned);
        write_row(path_, precision_, turned, caches.size, key_cache + caches.offset(number, filled + row, caches.size));
        write_row(path_, precision_, values.at(sequence, row, head * caches.value_size), caches.value_size,
                  value_cache + caches.offset(number, filled + row, caches.value_size));
      }
    });
  }

 private:
  // A caller who binds an output to its input's memory is spared the copy.
  uint8_t* in_place(const Call& call, size_t index, const Tensor& cache) const {
    auto* result = reinterpret_cast<uint8_t*>(call.output(index, cache.shape));
    if (cache.size && result != cache.data) {
      std::memmove(result, cache.data, static_cast<size_t>(cache.size * item_bytes(precision_)));
    }
    return result;
  }

  const Path& path_ = choose_path();
  const Precision precision_;
  const Sizes offsets_;
};

// One call of CacheAttention, whose operands have been checked.
struct Attending {
  const Path& path;
  const Caches& caches;
  const Rotary& rotary;
  Precision precision;
  Operand queries;
  Bias bias;
  int64_t batch, heads, keys;
  float scale;
  bool is_guarded;
  float* result;

  // `number` counts the keys' heads through the batch.
  CachedHead cached(int64_t number, int64_t first) const {
    return {caches.keys.as<uint8_t>() + caches.offset(number, first, caches.size),
            caches.values.as<uint8_t>() + caches.offset(number, first, caches.value_size), caches.size,
            caches.value_size, precision != Precision::kFp32};
  }

  float* result_at(int64_t sequence, int64_t row, int64_t head) const {
    return result + ((sequence * queries.length + row) * heads + head) * caches.value_size;
  }

  // For a few queries. A task is one position of the heads that share keys, and a part of those keys.
  void in_parts(const Call& call, double work) const {
    const int64_t group = heads / caches.heads, rows = batch * queries.length;
    const int64_t sharing =
        rows / caches.batch;  // Their tasks follow each other, and find the keys in the CPU's cache.
    const int64_t parts = count_parts(keys);
    const int64_t count = rows * heads * parts, turned_floats = rows * heads * caches.size;
    uint8_t* memory = scratch(Use::kOuter, 4 * (turned_floats + count * caches.value_size) + count * sizeof(Softmax));
    auto *turned = reinterpret_cast<float*>(memory), *mixed = turned + turned_floats;
    auto* found = reinterpret_cast<Softmax*>(mixed + count * caches.value_size);
    for (int64_t number = 0; number < rows * heads; number++) {
      const int64_t sequence = number / heads / queries.length, row = number / heads % queries.length;
      path.rotate(queries.at(sequence, row, number % heads * caches.size), caches.size, rotary.at(sequence, row),
                  turned + number * caches.size);
    }
    call.share(count / group, work, [&](int64_t turn) {
      const int64_t part = turn / sharing % parts, cached_head = turn / sharing / parts;
      const int64_t key_head = cached_head % caches.heads,
                    position = cached_head / caches.heads * sharing + turn % sharing;
      const int64_t number = position * caches.heads + key_head, task = number * parts + part;
      const int64_t sequence = number / caches.heads / queries.length, row = number / caches.heads % queries.length;
      const float* own = bias.at(sequence, key_head * group, row);
      const auto [start, end] = seen_keys(own, bias.head_stride, group, keys);
      // By the keys that it sees, so that padding changes nothing in its sums.
      const int64_t size = round_up(divide_up(end - start, count_parts(end - start)), kPanel),
                    first = least(end, start + part * size);
      const Queries some{turned + number * group * caches.size,
                         group,
                         0,
                         least(size, end - first),
                         scale,
                         own ? own + first : nullptr,
                         bias.head_stride,
                         is_guarded,
                         mixed + task * group * caches.value_size,
                         0};
      path.attend_cached(cached(cached_head, first), some, found + task * group);
    });
    for (int64_t number = 0; number < rows * heads; number++) {
      const int64_t first = number / group * parts * group + number % group;
      join_parts({found + first, mixed + first * caches.value_size, parts, group}, caches.value_size, is_guarded,
                 result + number * caches.value_size);
    }
  }

  void in_blocks(const Call& call, double work) const {
    const int64_t packs = caches.batch * caches.heads, blocks = divide_up(queries.length, kQueryRows);
    const int64_t bytes = packed_bytes(precision, keys, caches.size, caches.value_size);
    const int64_t turned_bytes = round_up(4 * queries.length * caches.size, kLine), group = heads / caches.heads;
    const int64_t wide_bytes = round_up(4 * keys * (caches.size + caches.value_size), kLine);
    const int64_t each = bytes + group * turned_bytes + (precision == Precision::kFp32 ? 0 : wide_bytes);
    uint8_t* memory = scratch(Use::kOuter, packs * each);
    auto packed = [&](int64_t number) {
      return lay_out_head(precision, keys, caches.size, caches.value_size, memory + number * each);
    };
    auto floats_at = [&](int64_t number, int64_t member) {
      return reinterpret_cast<float*>(memory + number * each + bytes + member * turned_bytes);
    };
    call.share(packs, work, [&](int64_t number) { pack(cached(number, 0), packed(number), floats_at(number, group)); });
    call.share(packs * group * blocks, work, [&](int64_t task) {
      const int64_t sequence = task / blocks / heads, head = task / blocks % heads, number = task / blocks / group;
      const int64_t first = task % blocks * kQueryRows, rows = least(kQueryRows, queries.length - first);
      float* turned = floats_at(number, head % group) + first * caches.size;
      for (int64_t row = 0; row < rows; row++) {
        path.rotate(queries.at(sequence, first + row, head * caches.size), caches.size,
                    rotary.at(sequence, first + row), turned + row * caches.size);
      }
      const float* own = bias.at(sequence, head, first);
      path.attend(packed(number),
                  {turned, rows, caches.size, count_seen(own, bias.row_stride, rows, keys), scale, own, bias.row_stride,
                   is_guarded, result_at(sequence, first, head), heads * caches.value_size});
    });
  }

  void pack(const CachedHead& head, const PackedHead& target, float* wide) const {
    const auto *own_keys = static_cast<const float*>(head.keys), *own_values = static_cast<const float*>(head.values);
    if (head.is_fp16) {
      own_keys = wide, own_values = wide + keys * head.size;
      path.widen_row(static_cast<const uint16_t*>(head.keys), keys * head.size, wide);
      path.widen_row(static_cast<const uint16_t*>(head.values), keys * head.value_size, wide + keys * head.size);
    }
    path.pack_head(target, own_keys, head.size, own_values, head.value_size);
  }
};

class CacheAttention : public Kernel {
 public:
  CacheAttention(const Attributes& attributes, Precision precision)
      : precision_(precision),
        heads_(attributes.integer("heads", 1, kLargestHead)),
        offset_(attributes.integers("offsets", 1, 0)[0]),
        scale_(attributes.number("scale")),
        is_guarded_(attributes.integer("guarded", 0, 1)) {}

  void run(const Call& call) const override {
    const Caches caches = read_caches(call, 3, precision_);
    require(heads_ % caches.heads == 0, "the keys' heads do not divide the queries' heads");
    // The beams of one input may share its keys and values.
    const Tensor given = call.input(0);
    const bool is_shared = caches.batch == 1 && given.shape.size() == 3 && given.shape[1] <= kFewQueries;
    const int64_t batch = is_shared ? given.shape[0] : caches.batch;
    const Operand queries = read_operand(given, batch, offset_, heads_ * caches.size);
    const Rotary rotary(call, 1, batch, queries.length, caches.size);
    const int64_t keys = read_count(call, 5, caches.capacity);
    require(keys, "there are no keys to attend to");
    const Bias bias = read_bias(call.input(6), {batch, heads_, queries.length, keys});
    float* result = call.output(0, {batch, queries.length, heads_ * caches.value_size});
    if (!batch || !queries.length) return;

    const Attending job{path_, caches, rotary, precision_, queries,     bias,
                        batch, heads_, keys,   scale_,     is_guarded_, result};
    const double work = static_cast<double>(batch * heads_ * (caches.size + caches.value_size)) *
                        static_cast<double>(queries.length * keys) / 8;
    queries.length <= kFewQueries ? job.in_parts(call, work) : job.in_blocks(call, work);
  }

 private:
  const Path& path_ = choose_path();
  const Precision precision_;
  const int64_t heads_, offset_;
  const float scale_;
  const bool is_guarded_;
};

}  // namespace

Kernel* make_cache_write(const Attributes& attributes, Precision precision) {
  return new CacheWrite(attributes, precision);
}

Kernel* make_cache_attention(const Attributes& attributes, Precision precision) {
  return new CacheAttention(attributes, precision);
}

}  // namespace modelport
