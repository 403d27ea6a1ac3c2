// Make a row of floats ready to be multiplied: normalise it, and round it with a scale of its own.
#pragma once

#include "lanes.h"

namespace modelport {
namespace {

// Rows and columns in int16 are scaled to this Euclidean length. No number can then leave 16 bits, nor a sum 32.
constexpr float kInt16Length = 32000;
constexpr float kTiny = 1e-30f;

// The sum over the row of `term(vector, numbers left)`, in four chains so that the additions overlap.
template <typename Term>
INLINE float sum_over(const float* row, int64_t size, Term term) {
  Floats sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    UNROLL for (int part = 0; part < 4; part++) sums[part] += term(load(row + at + part * kLanes), kLanes);
  }
  for (; at < size; at += kLanes) sums[0] += term(load_some(row + at, size - at), size - at);
  return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE float sum_of_squares(const float* row, int64_t size) {
  return sum_over(row, size, [](Floats x, int64_t) { return x * x; });
}

void normalise(const Preparation& how, const float* row, float* result) {
  const int64_t size = how.inputs;
  const float share = 1 / static_cast<float>(size);
  const float mean = how.norm == Norm::kRms ? 0 : share * sum_over(row, size, [](Floats x, int64_t) { return x; });
  const float variance = share * sum_over(row, size, [=](Floats x, int64_t left) {
                           const Floats centred = keep_some(x - mean, left, Floats{});
                           return centred * centred;
                         });
  const float inverse = 1 / __builtin_sqrtf(variance + how.epsilon);
  const float *scale = how.norm_scale, *shift = how.norm_shift;
  for (int64_t at = 0; at < size; at += kLanes) {
    const int64_t left = size - at;
    const Floats unit = (load_some(row + at, left) - mean) * inverse;
    store_some(result + at, left, unit * load_some(scale + at, left) + load_some(shift + at, left));
  }
}

// Writes `round(vector)`, which fits in 16 bits, for the row and for zeros up to its padded size.
template <typename Round>
INLINE void round_to_halves(const float* row, int64_t size, uint8_t* result, Round round) {
  int64_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    store_halves(result + 2 * at, round(load(row + at)), round(load(row + at + kLanes)));
  }
  if (const int64_t left = size - at) {
    const Floats second = left > kLanes ? load_some(row + at + kLanes, left - kLanes) : Floats{};
    store_halves(result + 2 * at, round(load_some(row + at, left)), round(second));
  }
}

INLINE float int16_scale(float squares) { return __builtin_sqrtf(squares + kTiny) / kInt16Length; }

INLINE RowScale to_int16(const float* row, int64_t size, float squares, uint8_t* result) {
  const float scale = int16_scale(squares), inverse = 1 / scale;
  round_to_halves(row, size, result, [=](Floats x) { return nearest(x * inverse); });
  return {scale + (scale - scale), 0};  // An infinity becomes NaN.
}

INLINE RowScale to_bf16(const float* row, int64_t size, uint8_t* result) {
  round_to_halves(row, size, result, [](Floats x) {
    const Words bits = Words(x), rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
    return Words(Ints(x == x ? rounded : bits | 0x400000u) >> 16);
  });
  return {1, 0};
}

INLINE RowScale to_fp32(const float* row, int64_t size, uint8_t* result) {
  for (int64_t at = 0; at < size; at += kLanes) store(result + 4 * at, load_some(row + at, size - at));
  return {1, 0};
}

// From the row's least to its largest number in 255 steps. `work` may be the row itself.
INLINE RowScale to_int8(const Preparation& how, const float* row, float* work, uint8_t* result) {
  const int64_t size = how.inputs;
  const float *gain = how.gain, *offset = how.offset;
  const Floats first = all(row[0] * gain[0] + offset[0]);
  Floats lows[2] = {first, first}, highs[2] = {first, first}, sums[2] = {};
  auto take = [&](int chain, int64_t at, Floats x) {
    lows[chain] = at_most(x, lows[chain]);
    highs[chain] = at_least(x, highs[chain]);
    sums[chain] += x;
    store(work + at, x);
  };
  int64_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    take(0, at, load(row + at) * load(gain + at) + load(offset + at));
    take(1, at + kLanes, load(row + at + kLanes) * load(gain + at + kLanes) + load(offset + at + kLanes));
  }
  for (; at < size; at += kLanes) {
    const int64_t left = size - at;
    const Floats x = load_some(row + at, left) * load_some(gain + at, left) + load_some(offset + at, left);
    take(0, at, keep_some(x, left, first));
  }
  for (; at % (4 * kLanes); at += kLanes) store(work + at, first);

  const float low = -largest(-at_most(lows[0], lows[1])), high = largest(at_least(highs[0], highs[1]));
  const float scale = (high - low) / 255 + kTiny, inverse = 1 / scale;
  const uint32_t flip = how.precision == Precision::kInt8 ? kByteOffset : 0;
  for (at = 0; at < size; at += 4 * kLanes) {
    Words numbers[4];
    UNROLL for (int part = 0; part < 4; part++) {
      numbers[part] = nearest((load(work + at + part * kLanes) - low) * inverse) ^ flip;
    }
    store_bytes(result + at, numbers);
  }
  const float sum = total(sums[0] + sums[1]);  // The extremes can miss a NaN, and the sum cannot.
  return {scale + (sum - sum), low + static_cast<float>(flip) * scale};
}

RowScale prepare(const Preparation& how, const float* row, float* normed, float* work, uint8_t* result) {
  if (how.norm != Norm::kNone) {
    float* target = normed ? normed : work;
    normalise(how, row, target);
    row = target;
  }
  switch (how.precision) {
    case Precision::kFp32:
      return to_fp32(row, how.inputs, result);
    case Precision::kBf16:
      return to_bf16(row, how.inputs, result);
    case Precision::kInt16:
      return to_int16(row, how.inputs, sum_of_squares(row, how.inputs), result);
    default:
      return to_int8(how, row, work, result);
  }
}

}  // namespace
}  // namespace modelport
