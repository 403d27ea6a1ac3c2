// Compiles only if native/runtime_api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../native/runtime_api.h"

namespace {

using namespace modelport;

// Our name for each of the header's types that we declare anew.
template <typename T>
struct Ours {
  using Type = T;
};
template <typename T>
using Our = typename Ours<T>::Type;
template <typename T>
struct Ours<T*> {
  using Type = Our<T>*;
};
template <typename Result, typename... Arguments>
struct Ours<Result(Arguments...)> {
  using Type = Our<Result>(Our<Arguments>...);
};
template <typename Result, typename... Arguments>
struct Ours<Result(Arguments...) noexcept> : Ours<Result(Arguments...)> {};

#define SAME_ENUM(theirs, ours)                    \
  template <>                                      \
  struct Ours<theirs> {                            \
    static_assert(sizeof(theirs) == sizeof(ours)); \
    using Type = ours;                             \
  }
SAME_ENUM(OrtErrorCode, ErrorCode);
SAME_ENUM(ONNXTensorElementDataType, Element);
SAME_ENUM(OrtCustomOpInputOutputCharacteristic, Presence);
SAME_ENUM(OrtMemType, Memory);

#define ENTRY(name)                                                                 \
  static_assert(offsetof(OrtApi, name) == api::name::place * sizeof(void*), #name); \
  static_assert(std::is_same_v<Our<decltype(OrtApi::name)>, api::name::Function>, #name)
ENTRY(CreateStatus);
ENTRY(CreateCustomOpDomain);
ENTRY(CustomOpDomain_Add);
ENTRY(AddCustomOpDomain);
ENTRY(GetTensorMutableData);
ENTRY(GetTensorElementType);
ENTRY(GetDimensionsCount);
ENTRY(GetDimensions);
ENTRY(GetTensorTypeAndShape);
ENTRY(KernelInfoGetAttribute_float);
ENTRY(KernelInfoGetAttribute_int64);
ENTRY(KernelContext_GetInputCount);
ENTRY(KernelContext_GetOutputCount);
ENTRY(KernelContext_GetInput);
ENTRY(KernelContext_GetOutput);
ENTRY(ReleaseTensorTypeAndShapeInfo);
ENTRY(KernelInfoGetAttributeArray_float);
ENTRY(KernelInfoGetAttributeArray_int64);
ENTRY(HasSessionConfigEntry);
ENTRY(GetSessionConfigEntry);
ENTRY(KernelContext_ParallelFor);

// An operator's functions are handed the table itself, under our name for it.
template <typename T>
struct OnTable {
  using Type = Our<T>;
};
template <typename Result, typename... Arguments>
struct OnTable<Result (*)(const OrtCustomOp*, Arguments...)> {
  using Type = Our<Result> (*)(const OperatorTable*, Our<Arguments>...);
};

#define FIELD(theirs, ours)                                                             \
  static_assert(offsetof(OrtCustomOp, theirs) == offsetof(OperatorTable, ours), #ours); \
  static_assert(std::is_same_v<OnTable<decltype(OrtCustomOp::theirs)>::Type, decltype(OperatorTable::ours)>, #ours)
FIELD(version, version);
FIELD(GetName, name);
FIELD(GetExecutionProviderType, provider);
FIELD(GetInputType, input_type);
FIELD(GetInputTypeCount, input_count);
FIELD(GetOutputType, output_type);
FIELD(GetOutputTypeCount, output_count);
FIELD(KernelDestroy, destroy);
FIELD(GetInputCharacteristic, input_presence);
FIELD(GetOutputCharacteristic, output_presence);
FIELD(GetInputMemoryType, input_memory);
FIELD(GetVariadicInputMinArity, fewest_variadic_inputs);
FIELD(GetVariadicInputHomogeneity, variadic_inputs_are_alike);
FIELD(CreateKernelV2, create);
FIELD(KernelComputeV2, compute);
FIELD(GetStartVersion, first_version);
FIELD(GetEndVersion, last_version);
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, api_of_version));

#define VALUE(theirs, ours) static_assert(static_cast<int>(theirs) == static_cast<int>(ours))
VALUE(ORT_INVALID_ARGUMENT, ErrorCode::kInvalidArgument);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, Element::kFloat);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, Element::kUint8);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, Element::kInt8);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, Element::kInt16);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, Element::kInt64);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, Element::kFloat16);
VALUE(ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, Element::kBfloat16);
VALUE(INPUT_OUTPUT_REQUIRED, Presence::kRequired);
VALUE(INPUT_OUTPUT_VARIADIC, Presence::kVariadic);
VALUE(OrtMemTypeDefault, Memory::kDefault);

}  // namespace
