// The operators. src/modelport/backends/onnx/kernels/functions says in standard ONNX what each of them computes.
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

Kernel* make_product(const Attributes& attributes, Precision precision);
Kernel* make_convolution(const Attributes& attributes, Precision precision);
Kernel* make_winograd(const Attributes& attributes, Precision precision);
Kernel* make_direct(const Attributes& attributes, Precision precision);
Kernel* make_chained_winograd(const Attributes& attributes, Precision precision);
Kernel* make_chained_depthwise(const Attributes& attributes, Precision precision);
Kernel* make_chain(const Attributes& attributes, Precision precision);
Kernel* make_lstm(const Attributes& attributes, Precision precision);
Kernel* make_gru(const Attributes& attributes, Precision precision);
Kernel* make_means(const Attributes& attributes, Precision precision);
Kernel* make_moments(const Attributes& attributes, Precision precision);
Kernel* make_norm(const Attributes& attributes, Precision precision);
Kernel* make_resample(const Attributes& attributes, Precision precision);
Kernel* make_attention(const Attributes& attributes, Precision precision);
// With any precision but kFp32, the KV cache is in fp16.
Kernel* make_cache_write(const Attributes& attributes, Precision precision);
Kernel* make_cache_attention(const Attributes& attributes, Precision precision);
Kernel* make_paged_write(const Attributes& attributes, Precision precision);
Kernel* make_paged_attention(const Attributes& attributes, Precision precision);
Kernel* make_spectrum(const Attributes& attributes, Precision precision);
Kernel* make_pooling(const Attributes& attributes, Precision precision);
Kernel* make_depthwise(const Attributes& attributes, Precision precision);
Kernel* make_clear_padding(const Attributes& attributes, Precision precision);

Epilogue read_epilogue(const Attributes& attributes, Precision precision);

constexpr Element weight_type(Precision precision) {
  if (is_int8(precision)) return Element::kInt8;
  if (for_rows(precision) == Precision::kInt16) return Element::kInt16;
  return precision == Precision::kBf16 ? Element::kBfloat16 : Element::kFloat;
}

constexpr Element cache_type(Precision precision) {
  return precision == Precision::kFp32 ? Element::kFloat : Element::kFloat16;
}

}  // namespace modelport
