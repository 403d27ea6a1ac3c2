// Round many rows at once: each with a scale of its own, or a band of pixels with one for all.
#pragma once

#include "activations.h"
#include "rows.h"

namespace modelport {
namespace {

// A patch in a band is at most this long. Times a column's kInt16Length, that is just under 2 ** 31.
constexpr float kPatchLength = 64000;
constexpr float kLargestInt16 = 32767;

// Lane k of the result joins all the lanes of vector k. That takes far fewer steps than reducing each by itself.
template <typename Join>
INLINE Floats reduce_each(Floats (&x)[kLanes], Join join) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    UNROLL for (int at = 0; at < half; at++) {
      Ints own{};
      UNROLL for (int lane = 0; lane < kLanes; lane++) own[lane] = lane & half ? kLanes + lane : lane;
      x[at] = join(shuffle(x[at], x[at + half], own), shuffle(x[at], x[at + half], own ^ half));
    }
  }
  return x[0];
}

// kLanes rows are measured side by side. Those past the last repeat it.
struct RowGroup {
  const float* rows[kLanes];
  int64_t count;

  RowGroup(const RowBlock& block, int64_t top) : count(least(kLanes, block.rows - top)) {
    UNROLL for (int row = 0; row < kLanes; row++) rows[row] =
        block.first + (top + least(row, count - 1)) * block.stride;
  }
};

INLINE void rows_to_int16(int64_t size, const RowBlock& block, int64_t top) {
  const RowGroup group(block, top);
  Floats squares[kLanes] = {};
  auto add_squares = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < kLanes; row++) {
      const Floats x = load_some(group.rows[row] + at, left);
      squares[row] += x * x;
    }
  };
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) add_squares(at, kLanes);
  if (at < size) add_squares(at, size - at);
  const Floats sums = reduce_each(squares, [](Floats one, Floats other) { return one + other; });
  const Floats scales = square_root(sums + kTiny) * (1 / kInt16Length), inverses = 1 / scales;
  const Floats checked = scales + (scales - scales);  // An infinity becomes NaN.
  float own_scales[kLanes], own_inverses[kLanes];
  store(own_scales, checked);
  store(own_inverses, inverses);
  for (int64_t row = 0; row < group.count; row++) {
    const float inverse = own_inverses[row];
    block.scales[top + row] = {own_scales[row], 0};
    round_to_halves(group.rows[row], size, block.result + (top + row) * block.result_stride,
                    [=](Floats x) { return nearest(x * inverse); });
  }
}

// Writes `round(at, left)`, which fits in a byte, for each vector of `size` numbers and for up to three more.
template <typename Round>
INLINE void round_to_bytes(int64_t size, uint8_t* result, Round round) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    Words numbers[4];
    UNROLL for (int part = 0; part < 4; part++) numbers[part] = round(at + part * kLanes, kLanes);
    store_bytes(result + at, numbers);
  }
  if (at == size) return;
  Words numbers[4] = {};
  UNROLL for (int part = 0; part < 4; part++) {
    if (at + part * kLanes < size) numbers[part] = round(at + part * kLanes, size - at - part * kLanes);
  }
  store_bytes(result + at, numbers);
}

INLINE void rows_to_int8(const Preparation& how, const RowBlock& block, int64_t top) {
  const RowGroup group(block, top);
  const int64_t size = how.inputs;
  const float *gain = how.gain, *offset = how.offset;
  auto read = [=](const float* row, int64_t at, int64_t left) __attribute__((always_inline)) {
    return load_some(row + at, left) * load_some(gain + at, left) + load_some(offset + at, left);
  };
  Floats lows[kLanes], highs[kLanes], poison[kLanes];
  for (int first = 0; first < kLanes; first += 4) {
    Floats low[4], high[4], sum[4] = {};
    UNROLL for (int row = 0; row < 4; row++) low[row] = high[row] = all(group.rows[first + row][0] * *gain + *offset);
    auto measure = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
      UNROLL for (int row = 0; row < 4; row++) {
        const Floats x = read(group.rows[first + row], at, left);
        low[row] = at_most(keep_some(x, left, low[row]), low[row]);
        high[row] = at_least(keep_some(x, left, high[row]), high[row]);
        sum[row] += x;  // The extremes can miss a NaN, and the sum cannot.
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= size; at += kLanes) measure(at, kLanes);
    if (at < size) measure(at, size - at);
    UNROLL for (int row = 0; row < 4; row++) {
      lows[first + row] = low[row], highs[first + row] = high[row], poison[first + row] = sum[row];
    }
  }
  const Floats low = reduce_each(lows, [](Floats one, Floats other) { return at_most(one, other); });
  const Floats high = reduce_each(highs, [](Floats one, Floats other) { return at_least(one, other); });
  const Floats sums = reduce_each(poison, [](Floats one, Floats other) { return one + other; });
  const uint32_t flip = how.precision == Precision::kInt8 ? kByteOffset : 0;
  const Floats scales = (high - low) / 255 + kTiny, inverses = 1 / scales;
  const Floats checked = scales + (sums - sums), origins = low + static_cast<float>(flip) * scales;
  for (int64_t row = 0; row < group.count; row++) {
    const float inverse = inverses[row], own_low = low[row], *values = group.rows[row];
    block.scales[top + row] = {checked[row], origins[row]};
    round_to_bytes(size, block.result + (top + row) * block.result_stride, [=](int64_t at, int64_t left) {
      return nearest((read(values, at, left) - own_low) * inverse) ^ flip;
    });
  }
}

// The operands are copied, so the compiler knows that writing a result cannot change them.
void round_rows(const Preparation& given, const RowBlock& rows) {
  const Preparation how = given;
  const RowBlock block = rows;
  if (how.precision == Precision::kBf16) {
    for (int64_t row = 0; row < block.rows; row++) {
      to_bf16(block.first + row * block.stride, how.inputs, block.result + row * block.result_stride);
    }
    return;
  }
  for (int64_t top = 0; top < block.rows; top += kLanes) {
    how.precision == Precision::kInt16 ? rows_to_int16(how.inputs, block, top) : rows_to_int8(how, block, top);
  }
}

// A patch is no longer than the whole band, nor than if each of its numbers were the largest.
RowScale band_to_int16(const float* band, int64_t size, int64_t patch, uint8_t* result) {
  Floats peaks[4] = {}, squares[4] = {};
  for (int64_t at = 0; at < size; at += 4 * kLanes) {
    UNROLL for (int part = 0; part < 4; part++) {
      const Floats x = load(band + at + part * kLanes);
      peaks[part] = at_least(magnitude(x), peaks[part]);
      squares[part] += x * x;
    }
  }
  const float peak = largest(at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3])));
  const float whole = __builtin_sqrtf(total((squares[0] + squares[1]) + (squares[2] + squares[3])) + kTiny);
  const float filled = peak * __builtin_sqrtf(static_cast<float>(patch));
  const float for_sums = (filled < whole ? filled : whole) / kPatchLength, for_numbers = peak / kLargestInt16;
  const float scale = (for_numbers > for_sums ? for_numbers : for_sums) + kTiny, inverse = 1 / scale;
  round_to_halves(band, round_up(size, 2 * kLanes), result, [=](Floats x) { return nearest(x * inverse); });
  return {scale + (scale - scale), 0};
}

RowScale band_to_int8(const Preparation& how, float* band, int64_t size, uint8_t* result) {
  const int64_t channels = how.inputs;
  const float *gain = how.gain, *offset = how.offset;
  Floats lows[4] = {}, highs[4] = {}, sums[4] = {};
  auto measure = [&](int chain, int64_t at, int64_t channel) __attribute__((always_inline)) {
    const int64_t left = channels - channel;
    const Floats x = load_some(band + at, left) * load_some(gain + channel, left) + load_some(offset + channel, left);
    store_some(band + at, left, x);
    lows[chain] = at_most(x, lows[chain]);
    highs[chain] = at_least(x, highs[chain]);
    sums[chain] += x;
  };
  int64_t pixel = 0;
  for (; pixel + 4 * channels <= size; pixel += 4 * channels) {
    for (int64_t at = 0; at < channels; at += kLanes) {
      UNROLL for (int chain = 0; chain < 4; chain++) measure(chain, pixel + chain * channels + at, at);
    }
  }
  for (; pixel < size; pixel += channels) {
    for (int64_t at = 0; at < channels; at += kLanes) measure(0, pixel + at, at);
  }
  const float low = -largest(-at_most(at_most(lows[0], lows[1]), at_most(lows[2], lows[3])));
  const float high = largest(at_least(at_least(highs[0], highs[1]), at_least(highs[2], highs[3])));
  const float sum = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  const float scale = (high - low) / 255 + kTiny, inverse = 1 / scale;
  const uint32_t flip = how.precision == Precision::kInt8 ? kByteOffset : 0;
  round_to_bytes(round_up(size, 4 * kLanes), result,
                 [=](int64_t at, int64_t) { return nearest((load(band + at) - low) * inverse) ^ flip; });
  return {scale + (sum - sum), low + static_cast<float>(flip) * scale};
}

RowScale round_band(const Preparation& how, float* band, int64_t size, int64_t taps, uint8_t* result) {
  UNROLL for (int part = 0; part < 4; part++) store(band + size + part * kLanes, Floats{});
  if (how.precision == Precision::kBf16) return to_bf16(band, size, result);
  if (how.precision == Precision::kInt16) return band_to_int16(band, size, taps * how.inputs, result);
  return band_to_int8(how, band, size, result);
}

}  // namespace
}  // namespace modelport
