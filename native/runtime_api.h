// The few entries of ONNX Runtime's C API that the operators use. Its wheel has no header.
//
// The API is a table of functions that only ever grows, so an entry is known by its place in it.
// tests/native/against_header.cpp checks every place, signature and layout here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace modelport {

constexpr uint32_t kApiVersion = 17;  // The first that lends its threads to an operator.

enum class ErrorCode : int { kInvalidArgument = 2 };
enum class Element : int { kFloat = 1, kUint8 = 2, kInt8 = 3, kInt16 = 5, kInt64 = 7, kFloat16 = 10, kBfloat16 = 16 };
enum class Presence : int { kRequired = 0, kVariadic = 2 };
enum class Memory : int { kDefault = 0 };

template <size_t Place, typename Signature>
struct Entry {
  static constexpr size_t place = Place;
  using Function = Signature*;

  static Function in(const OrtApi* table) { return reinterpret_cast<const Function*>(table)[Place]; }
};

namespace api {
using Shape = OrtTensorTypeAndShapeInfo;
using CreateStatus = Entry<0, OrtStatus*(ErrorCode, const char*)>;
using CreateCustomOpDomain = Entry<26, OrtStatus*(const char*, OrtCustomOpDomain**)>;
using CustomOpDomain_Add = Entry<27, OrtStatus*(OrtCustomOpDomain*, const OrtCustomOp*)>;
using AddCustomOpDomain = Entry<28, OrtStatus*(OrtSessionOptions*, OrtCustomOpDomain*)>;
using GetTensorMutableData = Entry<51, OrtStatus*(OrtValue*, void**)>;
using GetTensorElementType = Entry<60, OrtStatus*(const Shape*, Element*)>;
using GetDimensionsCount = Entry<61, OrtStatus*(const Shape*, size_t*)>;
using GetDimensions = Entry<62, OrtStatus*(const Shape*, int64_t*, size_t)>;
using GetTensorTypeAndShape = Entry<65, OrtStatus*(const OrtValue*, Shape**)>;
using KernelInfoGetAttribute_float = Entry<85, OrtStatus*(const OrtKernelInfo*, const char*, float*)>;
using KernelInfoGetAttribute_int64 = Entry<86, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*)>;
using KernelContext_GetInputCount = Entry<88, OrtStatus*(const OrtKernelContext*, size_t*)>;
using KernelContext_GetOutputCount = Entry<89, OrtStatus*(const OrtKernelContext*, size_t*)>;
using KernelContext_GetInput = Entry<90, OrtStatus*(const OrtKernelContext*, size_t, const OrtValue**)>;
using KernelContext_GetOutput = Entry<91, OrtStatus*(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)>;
using ReleaseTensorTypeAndShapeInfo = Entry<99, void(Shape*)>;
using KernelInfoGetAttributeArray_float = Entry<162, OrtStatus*(const OrtKernelInfo*, const char*, float*, size_t*)>;
using KernelInfoGetAttributeArray_int64 = Entry<163, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*, size_t*)>;
using HasSessionConfigEntry = Entry<237, OrtStatus*(const OrtSessionOptions*, const char*, int*)>;
using GetSessionConfigEntry = Entry<238, OrtStatus*(const OrtSessionOptions*, const char*, char*, size_t*)>;
using KernelContext_ParallelFor =
    Entry<274, OrtStatus*(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)>;
}  // namespace api

// OrtApiBase.
struct ApiBase {
  const OrtApi* (*api_of_version)(uint32_t);
};

// OrtCustomOp, as far as version 17 reads it.
struct OperatorTable {
  uint32_t version;
  void* create_without_status;
  const char* (*name)(const OperatorTable*);
  const char* (*provider)(const OperatorTable*);
  Element (*input_type)(const OperatorTable*, size_t);
  size_t (*input_count)(const OperatorTable*);
  Element (*output_type)(const OperatorTable*, size_t);
  size_t (*output_count)(const OperatorTable*);
  void* compute_without_status;
  void (*destroy)(void*);
  Presence (*input_presence)(const OperatorTable*, size_t);
  Presence (*output_presence)(const OperatorTable*, size_t);
  Memory (*input_memory)(const OperatorTable*, size_t);
  int (*fewest_variadic_inputs)(const OperatorTable*);
  int (*variadic_inputs_are_alike)(const OperatorTable*);
  void* variadic_outputs[2];
  OrtStatus* (*create)(const OperatorTable*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*compute)(void*, OrtKernelContext*);
  void* infer_shapes;
  int (*first_version)(const OperatorTable*);
  int (*last_version)(const OperatorTable*);
};

}  // namespace modelport
