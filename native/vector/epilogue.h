// A GEMM's epilogue: from sums to results, while the sums are still in the first-level cache.
#pragma once

#include "activations.h"

namespace modelport {
namespace {

template <bool IsInteger>
INLINE Floats scaled(const Strip& strip, int64_t row, int64_t column, RowScale row_scale) {
  const Words sums = load<Words>(static_cast<const uint32_t*>(strip.sums) + row * kStrip + column);
  if constexpr (!IsInteger) return Floats(sums) + load(strip.bias + column);
  const Floats whole = to_floats(sums) * row_scale.scale + row_scale.low * load(strip.totals + column);
  return whole * load(strip.column_scales + column) + load(strip.bias + column);
}

constexpr int kSideBySide = 4;

// The arguments are copies, so the compiler knows that writing a result cannot change them.
template <Activation Kind, bool IsInteger, bool Rough>
void apply_epilogue_as(const Epilogue how, const Strip strip, const Strip* gated, const RowScale* scales,
                       const Destination to) {
  for (int64_t row = 0; row < to.rows; row++) {
    const int64_t place = to.places[row];
    const RowScale scale = scales[row];
    float* result = to.result + place * to.stride;
    const float* residual = to.residual;
    if (residual) residual += (place < to.residual_rows ? place : place % to.residual_rows) * to.stride;
    int64_t column = 0;
    // An activation is a long chain, so several are computed side by side.
    for (; column + kSideBySide * kLanes <= to.columns; column += kSideBySide * kLanes) {
      Floats x[kSideBySide];
      UNROLL for (int part = 0; part < kSideBySide; part++) {
        x[part] = activate<Kind, Rough>(scaled<IsInteger>(strip, row, column + part * kLanes, scale), how);
      }
      if (gated) {
        UNROLL for (int part = 0; part < kSideBySide; part++) x[part] *=
            scaled<IsInteger>(*gated, row, column + part * kLanes, scale);
      }
      if (residual) {
        UNROLL for (int part = 0; part < kSideBySide; part++) x[part] += load(residual + column + part * kLanes);
      }
      UNROLL for (int part = 0; part < kSideBySide; part++)
          store(result + column + part * kLanes, clipped(x[part], {how.low, how.high}));
    }
    for (; column < to.columns; column += kLanes) {
      const int64_t left = to.columns - column;
      Floats x = activate<Kind, Rough>(scaled<IsInteger>(strip, row, column, scale), how);
      if (gated) x *= scaled<IsInteger>(*gated, row, column, scale);
      if (residual) x += load_some(residual + column, left);
      store_some(result + column, left, clipped(x, {how.low, how.high}));
    }
  }
}

template <Activation Kind>
void apply_epilogue_with(const Epilogue& how, const Strip& strip, const Strip* gated, const RowScale* scales,
                         const Destination& to) {
  if (is_int8(how.precision)) return apply_epilogue_as<Kind, true, true>(how, strip, gated, scales, to);
  if (how.precision == Precision::kInt16) return apply_epilogue_as<Kind, true, false>(how, strip, gated, scales, to);
  apply_epilogue_as<Kind, false, false>(how, strip, gated, scales, to);
}

void apply_epilogue(const Epilogue& how, const Strip& strip, const Strip* gated, const RowScale* scales,
                    const Destination& to) {
  if (how.activation == Activation::kGelu) return apply_epilogue_with<Activation::kGelu>(how, strip, gated, scales, to);
  if (how.activation == Activation::kSwish)
    return apply_epilogue_with<Activation::kSwish>(how, strip, gated, scales, to);
  apply_epilogue_with<Activation::kNone>(how, strip, gated, scales, to);
}

}  // namespace
}  // namespace modelport
