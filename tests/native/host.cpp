// A stand-in for ONNX Runtime that runs single nodes: `host CALLERS THREADS < nodes > results`. nodes.py writes and
// reads both.
//
// It needs no Python, so it runs under QEMU. Each tensor and each thread's working memory is allocated by itself, so
// AddressSanitizer sees an access that would land unnoticed in the real runtime's arena.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "../../native/runtime_api.h"

using namespace modelport;

struct OrtStatus {
  std::string text;
};
struct OrtValue {
  Element type;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};
struct OrtKernelInfo {
  std::map<std::string, OrtValue> attributes;
};
struct OrtKernelContext {
  const std::vector<OrtValue>* inputs;
  std::vector<OrtValue> outputs;
  Element result;
};

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions*, const ApiBase*);

namespace {

constexpr size_t kMostBytes = 32 << 20;
constexpr OrtStatus* kFine = nullptr;

void* table[300];
std::map<std::string, const OperatorTable*> operators;
const char* thread_count;

template <typename Entry>
void provide(typename Entry::Function function) {
  table[Entry::place] = reinterpret_cast<void*>(function);
}

template <typename T>
OrtStatus* copy_attribute(const OrtKernelInfo* info, const char* name, T* values, size_t* count) {
  const auto found = info->attributes.find(name);
  if (found == info->attributes.end()) return new OrtStatus{name};
  if (values && found->second.bytes.size() > *count * sizeof(T)) return new OrtStatus{name};
  *count = found->second.bytes.size() / sizeof(T);
  if (values) std::memcpy(values, found->second.bytes.data(), found->second.bytes.size());
  return kFine;
}

template <typename T>
OrtStatus* copy_scalar(const OrtKernelInfo* info, const char* name, T* value) {
  size_t count = 1;
  return copy_attribute(info, name, value, &count);
}

const OrtValue& described(const api::Shape* shape) { return *reinterpret_cast<const OrtValue*>(shape); }

OrtStatus* make_output(OrtKernelContext* context, size_t index, const int64_t* sizes, size_t rank, OrtValue** made) {
  size_t bytes = context->result == Element::kFloat ? 4 : 2;
  for (size_t axis = 0; axis < rank; axis++) bytes *= sizes[axis];
  if (bytes > kMostBytes) return new OrtStatus{"the output is too large"};
  *made = &context->outputs.at(index);
  **made = {context->result, {sizes, sizes + rank}, std::vector<char>(bytes, 0x7e)};  // Huge, if it is left unwritten.
  return kFine;
}

OrtStatus* parallel_for(const OrtKernelContext*, void (*run)(void*, size_t), size_t count, size_t, void* data) {
  const size_t step = std::min<size_t>(count, std::atoi(thread_count));
  auto take_share = [=](size_t first) {
    for (size_t task = first; task < count; task += step) run(data, task);
  };
  std::vector<std::thread> helpers;
  for (size_t first = 1; first < step; first++) helpers.emplace_back(take_share, first);
  take_share(0);
  for (std::thread& helper : helpers) helper.join();
  return kFine;
}

void provide_all() {
  provide<api::CreateStatus>([](ErrorCode, const char* text) { return new OrtStatus{text}; });
  provide<api::CreateCustomOpDomain>([](auto, auto) { return kFine; });
  provide<api::AddCustomOpDomain>([](auto, auto) { return kFine; });
  provide<api::CustomOpDomain_Add>([](auto, const OrtCustomOp* custom) {
    const auto* op = reinterpret_cast<const OperatorTable*>(custom);
    return operators[op->name(op)] = op, kFine;
  });
  provide<api::GetTensorMutableData>([](auto value, auto data) { return *data = value->bytes.data(), kFine; });
  provide<api::GetTensorTypeAndShape>([](const OrtValue* value, api::Shape** shape) {
    return *shape = reinterpret_cast<api::Shape*>(const_cast<OrtValue*>(value)), kFine;
  });
  provide<api::ReleaseTensorTypeAndShapeInfo>([](auto) {});
  provide<api::GetTensorElementType>([](auto shape, auto type) { return *type = described(shape).type, kFine; });
  provide<api::GetDimensionsCount>([](auto shape, auto rank) { return *rank = described(shape).shape.size(), kFine; });
  provide<api::GetDimensions>([](const api::Shape* shape, int64_t* sizes, size_t) {
    for (int64_t size : described(shape).shape) *sizes++ = size;
    return kFine;
  });
  provide<api::KernelInfoGetAttribute_float>(copy_scalar);
  provide<api::KernelInfoGetAttribute_int64>(copy_scalar);
  provide<api::KernelInfoGetAttributeArray_int64>(copy_attribute);
  provide<api::KernelInfoGetAttributeArray_float>(copy_attribute);
  provide<api::HasSessionConfigEntry>([](auto, auto, int* has) { return *has = 1, kFine; });
  provide<api::GetSessionConfigEntry>(
      [](auto, auto, char* text, auto) { return std::strcpy(text, thread_count), kFine; });
  provide<api::KernelContext_GetInputCount>([](auto call, auto count) { return *count = call->inputs->size(), kFine; });
  provide<api::KernelContext_GetOutputCount>(
      [](auto call, auto count) { return *count = call->outputs.size(), kFine; });
  provide<api::KernelContext_GetInput>(
      [](auto call, auto index, auto value) { return *value = &call->inputs->at(index), kFine; });
  provide<api::KernelContext_GetOutput>(make_output);
  provide<api::KernelContext_ParallelFor>(parallel_for);
}

int64_t read_number() {
  int64_t number = 0;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(2);
  return number;
}

template <typename Sequence>
Sequence read_sequence() {
  Sequence items(read_number(), 0);
  if (!items.empty() && std::fread(items.data(), sizeof items[0], items.size(), stdin) != items.size()) std::exit(2);
  return items;
}

OrtValue read_value() {
  return {static_cast<Element>(read_number()), read_sequence<std::vector<int64_t>>(),
          read_sequence<std::vector<char>>()};
}

template <typename Sequence>
void write_sequence(const Sequence& items) {
  const int64_t count = items.size();
  std::fwrite(&count, sizeof count, 1, stdout);
  if (count) std::fwrite(items.data(), sizeof items[0], count, stdout);
}

// Writes why the node was refused, or an empty reason and the outputs. All the callers must get the same bytes.
void run_node(int callers) {
  const OperatorTable* op = operators.at(read_sequence<std::string>());
  OrtKernelInfo info;
  for (int64_t count = read_number(); count--;) {
    const auto name = read_sequence<std::string>();
    info.attributes[name] = read_value();
  }
  std::vector<OrtValue> inputs(read_number());
  for (OrtValue& input : inputs) input = read_value();

  void* kernel = nullptr;
  std::vector<OrtKernelContext> calls(callers,
                                      {&inputs, std::vector<OrtValue>(op->output_count(op)), op->output_type(op, 0)});
  std::vector<OrtStatus*> statuses(callers);
  statuses[0] = op->create(op, reinterpret_cast<const OrtApi*>(table), &info, &kernel);
  if (kernel) {
    std::vector<std::thread> threads;
    for (int at = 0; at < callers; at++)
      threads.emplace_back([&, at] { statuses[at] = op->compute(kernel, &calls[at]); });
    for (std::thread& thread : threads) thread.join();
    op->destroy(kernel);
  }
  write_sequence(statuses[0] ? statuses[0]->text : "");
  for (size_t index = 0; !statuses[0] && index < op->output_count(op); index++) {
    const OrtValue& output = calls[0].outputs[index];
    for (const OrtKernelContext& call : calls) {
      if (call.outputs[index].bytes != output.bytes) std::exit(3);
    }
    write_sequence(output.shape);
    write_sequence(output.bytes);
  }
  for (OrtStatus* status : statuses) delete status;
}

}  // namespace

int main(int, char** arguments) {
  thread_count = arguments[2];
  provide_all();
  const ApiBase base{[](uint32_t) { return reinterpret_cast<const OrtApi*>(table); }};
  if (RegisterCustomOps(nullptr, &base)) return 4;
  for (int64_t count = read_number(); count--;) run_node(std::atoi(arguments[1]));
}
