#include "chain.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "operators.h"

namespace modelport {
namespace {

constexpr size_t kMostSteps = 256;
constexpr int64_t kTaskColumns = 256;

constexpr int64_t code_of(Operation operation) { return static_cast<int64_t>(operation); }

double cost_of(const std::vector<Step>& steps) {
  double cost = 2;
  for (const Step& step : steps) cost += step.operation < Operation::kSwish ? 1.5 : 12;
  return cost;
}

std::vector<Tensor>& with_first(std::vector<Tensor>& tensors, const Sizes& shape) {
  tensors[0] = {shape, checked_size(shape), nullptr};
  return tensors;
}

class ChainOperator : public Kernel {
 public:
  explicit ChainOperator(const Attributes& attributes) : chain_(attributes, "chain") {}

  void run(const Call& call) const override { BoundChain(chain_, call.input_and_rest(1)).run_whole(call, path_); }

 private:
  const Path& path_ = choose_path();
  const Chain chain_;
};

}  // namespace

Chain::Chain(const Attributes& attributes, const std::string& name, Precision beside) {
  read(attributes.list<int64_t>((name + "_steps").c_str()), attributes.list<float>((name + "_numbers").c_str()));
  for (Part& part : parts_) part.is_rough = beside != Precision::kFp32;
}

Chain::Chain(const Epilogue& epilogue, bool has_residual) {
  Sizes steps;
  std::vector<float> numbers;
  auto add = [&](Operation operation, int64_t operand, float first = 0, float second = 0) {
    steps.insert(steps.end(), {code_of(operation), operand, 0, 0});
    numbers.insert(numbers.end(), {first, second});
  };
  add(Operation::kLoad, 0);
  if (epilogue.activation == Activation::kGelu) add(Operation::kGelu, 0);
  if (epilogue.activation == Activation::kSwish) add(Operation::kSwish, 0, epilogue.slope, epilogue.cubic);
  if (has_residual) add(Operation::kAdd, 1);
  add(Operation::kClip, 0, epilogue.low, epilogue.high);
  add(Operation::kEnd, 0);
  read(steps, numbers);
}

void Chain::read(const Sizes& steps, const std::vector<float>& numbers) {
  const size_t count = numbers.size() / 2;
  require(count && count <= kMostSteps && numbers.size() == 2 * count && steps.size() == 4 * count,
          "a chain does not have four integers and two floats for each step");
  Part part;
  bool is_saved[kRegisters] = {};
  for (size_t at = 0; at < count; at++) {
    const int64_t code = steps[4 * at], source = steps[4 * at + 1], first = steps[4 * at + 2],
                  width = steps[4 * at + 3];
    require(code >= 0 && code <= code_of(Operation::kEnd), "a chain has an unknown operation");
    Step step{static_cast<Operation>(code), 0, numbers[2 * at], numbers[2 * at + 1]};
    require(!part.steps.empty() || step.operation == Operation::kLoad, "a chain must begin by loading");
    if (step.operation == Operation::kEnd) {
      parts_.push_back(std::move(part));
      part = {};
      std::fill_n(is_saved, kRegisters, false);
      continue;
    }
    if (step.operation == Operation::kSave || (takes_operand(step.operation) && source < 0)) {
      require(source < 0 && source >= -kRegisters, "a chain has no such register");
      step.operand = static_cast<int32_t>(-1 - source);
      is_saved[step.operand] |= step.operation == Operation::kSave;
      require(is_saved[step.operand], "a chain reads a register before it is written");
    } else if (takes_operand(step.operation)) {
      require(first >= 0 && width >= 0 && most(first, width) <= kLargestSize && (width || !first),
              "an attribute is out of range");
      auto is_same = [&](const Operand& each) {
        return each.tensor == source && each.first == first && each.count == width;
      };
      const auto place = std::find_if(part.operands.begin(), part.operands.end(), is_same) - part.operands.begin();
      require(place < kMostOperands, "a chain has too many operands");
      if (static_cast<size_t>(place) == part.operands.size()) part.operands.push_back({source, first, width});
      step.operand = static_cast<int32_t>(kRegisters + place);
    }
    part.steps.push_back(step);
  }
  require(part.steps.empty(), "a chain has no end");
}

Bounds Chain::take_clipping() {
  std::vector<Step>& steps = parts_[0].steps;
  const std::vector<Operand>& operands = parts_[0].operands;
  auto reads_first = [&](const Step& step) {
    return step.operand >= kRegisters && operands[static_cast<size_t>(step.operand - kRegisters)].tensor == 0;
  };
  const bool clips = parts_.size() == 1 && steps.size() > 1 && steps[1].operation == Operation::kClip;
  if (!clips || !reads_first(steps[0]) || std::count_if(steps.begin(), steps.end(), reads_first) > 1) {
    return {-INFINITY, INFINITY};
  }
  const Bounds bounds{steps[1].first, steps[1].second};
  steps.erase(steps.begin() + 1);
  return bounds;
}

BoundChain::BoundChain(const Chain& chain, const std::vector<Tensor>& tensors) {
  parts_.reserve(chain.parts_.size());
  for (const Chain::Part& code : chain.parts_) {
    Sizes shape = bind(code, tensors);
    if (!shape.empty()) shape.back() = columns_;
    if (!shape_.empty()) shape_.back() = columns_;
    require(parts_.size() == 1 || (shape == shape_ && !shape.empty()), "a chain's parts do not fit side by side");
    shape_ = std::move(shape);
  }
  checked_size(shape_);
  for (size_t axis = 0; axis + 1 < shape_.size(); axis++) rows_ *= shape_[axis];
}

// Returns the part's shape.
Sizes BoundChain::bind(const Chain::Part& code, const std::vector<Tensor>& tensors) {
  Part& part = parts_.emplace_back();
  int64_t sizes[kMostAxes + 1];  // The last axis first.
  std::fill_n(sizes, kMostAxes + 1, 1);
  size_t rank = 0;
  const size_t count = code.operands.size();
  for (size_t number = 0; number < count; number++) {
    const Chain::Operand& wanted = code.operands[number];
    require(wanted.tensor < static_cast<int64_t>(tensors.size()), "a chain reads a tensor that it was not given");
    const Tensor& tensor = tensors[static_cast<size_t>(wanted.tensor)];
    const Sizes& shape = tensor.shape;
    require(shape.size() <= kMostAxes, "a chain's operand has too many axes");
    const int64_t channels = shape.empty() ? 1 : shape.back(), width = wanted.count ? wanted.count : channels;
    require(wanted.first + width <= channels, "a chain reads channels that its operand does not have");
    Operand& operand = part.operands[number];
    operand = {tensor.as<float>(), wanted.tensor, wanted.first, width == 1, {}};
    int64_t stride = channels;
    for (size_t axis = 0; axis < shape.size(); axis++) {
      const int64_t size = axis ? shape[shape.size() - 1 - axis] : width;
      require(size == 1 || sizes[axis] == 1 || sizes[axis] == size, "a chain's operands cannot be broadcast together");
      if (size == 1) continue;
      sizes[axis] = size;
      if (axis) operand.strides[axis - 1] = std::exchange(stride, stride * size);
    }
    rank = std::max(rank, shape.size());
  }
  Sizes shape(sizes, sizes + rank);
  std::reverse(shape.begin(), shape.end());
  checked_size(shape);

  Operand *first = part.operands, *end = first + count;
  for (size_t axis = 0; axis + 1 < rank; axis++) {
    if (sizes[axis + 1] == 1) continue;
    const size_t last = part.axes - 1;
    auto goes_on = [&](const Operand& each) { return each.strides[axis] == each.strides[last] * part.sizes[last]; };
    if (part.axes && std::all_of(first, end, goes_on)) {
      part.sizes[last] *= sizes[axis + 1];
      continue;
    }
    for (Operand* each = first; each < end; each++) each->strides[part.axes] = each->strides[axis];
    part.sizes[part.axes++] = sizes[axis + 1];
  }
  if (!part.axes) part.sizes[part.axes++] = 1;
  for (Operand* each = first; each < end; each++) each->is_repeated &= sizes[0] != 1 || !each->strides[0];
  part.code = &code;
  part.columns = {columns_, columns_ + sizes[0]};
  columns_ += sizes[0];
  cost_ += cost_of(code.steps) * static_cast<double>(sizes[0]) / 8;
  return shape;
}

Rows BoundChain::in_place() const {
  const Part& part = parts_[0];
  if (parts_.size() > 1 || part.code->steps.size() > 1 || !rows_ || !columns_) return {};
  const Operand& operand = part.operands[0];
  return {operand.data ? operand.data + operand.first : nullptr, rows_ == 1 ? columns_ : operand.strides[0]};
}

Rows BoundChain::first_operand(int64_t row) const {
  const Part& part = parts_[0];
  const Operand& operand = part.operands[0];
  const bool is_dense = part.axes == 1 || operand.strides[1] == operand.strides[0] * part.sizes[0];
  if (part.axes > 2 || !is_dense) return {operand.data, 0};
  return {operand.data + row * operand.strides[0], operand.strides[0]};
}

void BoundChain::move_first(const float* data) {
  for (Part& part : parts_) {
    for (Operand& operand : part.operands) {
      if (operand.tensor == 0) operand.data = data;
    }
  }
}

void BoundChain::run(const Path& path, Range rows, Range columns, float* target, int64_t stride) const {
  for (const Part& part : parts_) {
    const int64_t first = most(columns.first, part.columns.first), end = least(columns.end, part.columns.end);
    if (first >= end) continue;
    const Range own{first - part.columns.first, end - part.columns.first};
    run_part(path, part, rows, own, target + (first - columns.first), stride);
  }
}

void BoundChain::run_part(const Path& path, const Part& part, Range rows, Range columns, float* target,
                          int64_t stride) {
  const std::vector<Step>& steps = part.code->steps;
  const size_t count = part.code->operands.size();
  for (int64_t row = rows.first; row < rows.end;) {
    int64_t places[kMostAxes], rest = row;
    for (size_t axis = 0; axis + 1 < part.axes; axis++) {
      places[axis] = rest % part.sizes[axis];
      rest /= part.sizes[axis];
    }
    places[part.axes - 1] = rest;
    const int64_t height = least(rows.end - row, part.sizes[0] - places[0]), width = columns.size();
    Stream streams[kMostOperands];
    bool is_flat = stride == width;  // Then the rows are taken as one, which fills the vectors.
    for (size_t number = 0; number < count; number++) {
      const Operand& operand = part.operands[number];
      int64_t offset = operand.first + (operand.is_repeated ? 0 : columns.first);
      for (size_t axis = 0; axis < part.axes; axis++) offset += places[axis] * operand.strides[axis];
      streams[number] = {operand.data + offset, operand.strides[0], operand.is_repeated};
      is_flat &= operand.strides[0] == (operand.is_repeated ? 0 : width);
    }
    path.run_chain({steps.data(), static_cast<int64_t>(steps.size()), streams, target + (row - rows.first) * stride,
                    stride, is_flat ? 1 : height, is_flat ? height * width : width, part.code->is_rough});
    row += height;
  }
}

void BoundChain::run_whole(const Call& call, const Path& path) const {
  float* result = call.output(0, shape_);
  const int64_t strips = divide_up(columns_, kTaskColumns);
  const Work work{rows_, strips, cost_ / static_cast<double>(most(strips, 1)), 0, 0};
  call.share(work, [&](Range rows, Range own) {
    const Range columns = own.in_items(kTaskColumns, columns_);
    run(path, rows, columns, result + rows.first * columns_ + columns.first, columns_);
  });
}

ChainedResult::ChainedResult(const Call& call, const Path& path, const Chain& chain, std::vector<Tensor> tensors,
                             const Sizes& shape)
    : call_(call),
      path_(path),
      bound_(chain, with_first(tensors, shape)),
      is_stretched_(bound_.shape() != shape || !chain.can_run_in_place()),
      apart_(is_stretched_ ? static_cast<size_t>(tensors[0].size) : 0),
      data_(is_stretched_ ? apart_.data() : call.output(0, shape)) {
  bound_.move_first(data_);
  is_pending_ = !is_stretched_ && bound_.in_place().first != data_;
}

void ChainedResult::finish(Range rows, Range columns) const {
  const int64_t width = bound_.columns();
  if (is_pending_) bound_.run(path_, rows, columns, data_ + rows.first * width + columns.first, width);
}

void ChainedResult::close() const {
  if (is_stretched_) bound_.run_whole(call_, path_);
}

bool Chain::can_run_in_place() const {
  auto is_cut = [](const Operand& operand) { return operand.tensor == 0 && operand.count; };
  return parts_.size() == 1 && std::none_of(parts_[0].operands.begin(), parts_[0].operands.end(), is_cut);
}

Kernel* make_chain(const Attributes& attributes, Precision) { return new ChainOperator(attributes); }

}  // namespace modelport
