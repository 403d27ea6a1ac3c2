#include "call.h"

namespace modelport {
namespace {

constexpr const char* kOutOfRange = "an attribute is out of range";
constexpr double kMostElements = 1e12;

}  // namespace

// An empty tensor may have any sizes beside its zero, so they are limited too.
int64_t checked_size(const Sizes& shape) {
  double bound = 1;
  int64_t size = 1;
  for (int64_t each : shape) {
    bound *= static_cast<double>(each ? each : 1);
    require(each >= 0 && each <= kLargestSize && bound <= kMostElements, "a tensor is too large");
    size *= each;
  }
  return size;
}

float Attributes::number(const char* name) const {
  float value = 0;
  check(api::KernelInfoGetAttribute_float::in(table_)(info_, name, &value));
  return value;
}

int64_t Attributes::integer(const char* name, int64_t least, int64_t most) const {
  int64_t value = 0;
  check(api::KernelInfoGetAttribute_int64::in(table_)(info_, name, &value));
  require(value >= least && value <= most, kOutOfRange);
  return value;
}

Sizes Attributes::integers(const char* name, size_t count, int64_t least, int64_t most) const {
  Sizes values(count);
  size_t found = count;
  check(api::KernelInfoGetAttributeArray_int64::in(table_)(info_, name, values.data(), &found));
  require(found == count, "an attribute has too few numbers");
  for (int64_t value : values) require(value >= least && value <= most, kOutOfRange);
  return values;
}

template <typename T>
std::vector<T> Attributes::list(const char* name) const {
  using Entry = std::conditional_t<std::is_same_v<T, float>, api::KernelInfoGetAttributeArray_float,
                                   api::KernelInfoGetAttributeArray_int64>;
  size_t count = 0;
  check(Entry::in(table_)(info_, name, nullptr, &count));
  std::vector<T> values(count);
  check(Entry::in(table_)(info_, name, values.data(), &count));
  return values;
}
template Sizes Attributes::list(const char*) const;
template std::vector<float> Attributes::list(const char*) const;

Tensor Call::input(size_t index, Element type) const {
  const OrtValue* value = nullptr;
  check(api::KernelContext_GetInput::in(table_)(context_, index, &value));
  require(value, "an input is missing");
  struct Described {
    const OrtApi* table;
    api::Shape* info = nullptr;
    ~Described() { api::ReleaseTensorTypeAndShapeInfo::in(table)(info); }
  } described{table_};
  check(api::GetTensorTypeAndShape::in(table_)(value, &described.info));
  Element found{};
  check(api::GetTensorElementType::in(table_)(described.info, &found));
  require(found == type, "an input has the wrong type");
  size_t rank = 0;
  check(api::GetDimensionsCount::in(table_)(described.info, &rank));
  Sizes shape(rank);
  check(api::GetDimensions::in(table_)(described.info, shape.data(), rank));
  void* data = nullptr;
  check(api::GetTensorMutableData::in(table_)(const_cast<OrtValue*>(value), &data));
  const int64_t size = checked_size(shape);
  return {std::move(shape), size, data};
}

std::vector<Tensor> Call::input_and_rest(size_t rest, size_t count) const {
  size_t given = 0;
  check(api::KernelContext_GetInputCount::in(table_)(context_, &given));
  std::vector<Tensor> tensors;
  tensors.reserve(given);
  tensors.push_back(input(0));
  for (size_t index = rest; index < given && index - rest < count; index++) tensors.push_back(input(index));
  return tensors;
}

bool Call::has_output(size_t index) const {
  size_t count = 0;
  check(api::KernelContext_GetOutputCount::in(table_)(context_, &count));
  return index < count;
}

float* Call::output(size_t index, const Sizes& shape) const {
  checked_size(shape);
  OrtValue* value = nullptr;
  check(api::KernelContext_GetOutput::in(table_)(context_, index, shape.data(), shape.size(), &value));
  require(value, "an output has no name");
  void* data = nullptr;
  check(api::GetTensorMutableData::in(table_)(value, &data));
  return static_cast<float*>(data);
}

void Call::parallel_for(void (*run)(void*, size_t), size_t count, void* data) const {
  check(api::KernelContext_ParallelFor::in(table_)(context_, run, count, 0, data));
}

}  // namespace modelport
