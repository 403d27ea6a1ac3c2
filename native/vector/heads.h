// One head's attention, a few queries at a time, so that their scores never leave the cache. Keys and values are packed
// as weights, and then both products are those of any layer.
#pragma once

#include "../scratch.h"
#include "activations.h"
#include "rows.h"
#include "tiles.h"

namespace modelport {
namespace {

INLINE RowScale prepare_vector(Precision precision, const float* row, int64_t size, uint8_t* result) {
  if (precision == Precision::kFp32) return to_fp32(row, size, result);
  return to_int16(row, size, sum_of_squares(row, size), result);
}

// Each key is a column.
void pack_keys(const PackedHead& head, const float* keys, int64_t stride) {
  const int64_t steps = count_steps(head.size, head.precision), bytes = row_bytes(head.size, head.precision);
  uint8_t* row = scratch(Use::kInner, bytes);
  for (int64_t key = 0; key < round_up(head.length, kPanel); key++) {
    for (int64_t at = 0; key + kPanel < head.length && at < head.size; at += kPanel) {
      __builtin_prefetch(keys + (key + kPanel) * stride + at);  // They lie too far apart for the CPU to foresee.
    }
    if (key == 0 || key == head.length) std::memset(row, 0, static_cast<size_t>(bytes));
    head.key_scales[key] =
        key < head.length ? prepare_vector(head.precision, keys + key * stride, head.size, row).scale : 0;
    uint8_t* column = head.keys + key / kPanel * steps * kLine + key % kPanel * 4;
    for (int64_t step = 0; step < steps; step++) store(column + step * kLine, load<uint32_t>(row + 4 * step));
  }
}

// Each channel is a column.
void pack_values(const PackedHead& head, const float* values, int64_t stride) {
  const int64_t steps = count_steps(head.length, head.precision);
  for (int64_t column = 0; column < head.value_size; column += kPanel) {
    auto read = [&](int64_t key, int vector) {
      const int64_t at = column + vector * kLanes, left = head.value_size - at;
      return key < head.length && left > 0 ? load_some(values + key * stride + at, left) : Floats{};
    };
    auto write = [&](int64_t step, int vector, auto numbers) {
      store(head.values + (column / kPanel * steps + step) * kLine + vector * sizeof numbers, numbers);
    };
    if (head.precision == Precision::kFp32) {
      for (int64_t step = 0; step < steps; step++) {
        UNROLL for (int vector = 0; vector < kPanelVectors; vector++) write(step, vector, read(step, vector));
      }
      continue;
    }
    Floats squares[kPanelVectors] = {}, inverses[kPanelVectors];
    for (int64_t key = 0; key < head.length; key++) {
      UNROLL for (int vector = 0; vector < kPanelVectors; vector++) squares[vector] +=
          read(key, vector) * read(key, vector);
    }
    UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
      const Floats scales = square_root(squares[vector] + kTiny) / kInt16Length;
      store(head.value_scales + column + vector * kLanes, scales + (scales - scales));
      inverses[vector] = 1 / scales;
    }
    for (int64_t step = 0; step < steps; step++) {
      UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
        const Words even = nearest(read(2 * step, vector) * inverses[vector]);
        const Words odd = nearest(read(2 * step + 1, vector) * inverses[vector]);
        write(step, vector, (even & 0xffffu) | (odd << 16));
      }
    }
  }
}

void pack_head(const PackedHead& head, const float* keys, int64_t key_stride, const float* values, int64_t stride) {
  pack_keys(head, keys, key_stride);
  pack_values(head, values, stride);
}

// Turns a row of sums, in place, into the softmax's numerators.
template <bool IsInteger>
INLINE Softmax exponentiate(float* row, int64_t keys, float scale, const float* key_scales, const float* bias) {
  constexpr int kChains = 4;
  Floats tops[kChains];
  UNROLL for (int chain = 0; chain < kChains; chain++) tops[chain] = all(-kInfinity);
  // Calls `visit(chain, at, left)` for each vector. The chains are independent, so that their work overlaps.
  auto for_vectors = [=](auto visit) __attribute__((always_inline)) {
    int64_t at = 0;
    for (; at + kChains * kLanes <= keys; at += kChains * kLanes) {
      UNROLL for (int chain = 0; chain < kChains; chain++) visit(chain, at + chain * kLanes, kLanes);
    }
    for (; at < keys; at += kLanes) visit(0, at, keys - at);
  };
  for_vectors([&](int chain, int64_t at, int64_t left) __attribute__((always_inline)) {
    Floats x = IsInteger ? to_floats(load<Words>(row + at)) * load(key_scales + at) * scale : load(row + at) * scale;
    if (bias) x += load_some(bias + at, left);
    x = keep_some(x, left, all(-kInfinity));
    tops[chain] = at_least(x, tops[chain]);
    store(row + at, x);
  });

  const float top = largest(at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3])));
  Floats sums[2] = {}, squares[2] = {};
  for_vectors([&](int chain, int64_t at, int64_t) __attribute__((always_inline)) {
    // What is too small to count must not become a denormal number, on which Intel's CPUs stall.
    const Floats below = (load(row + at) - top) * kLog2E;
    const Floats weight =
        IsInteger ? power_of_two<true>(below, -40) : power_of_two<false>(below < -80 ? all(-127) : below);
    sums[chain % 2] += weight;
    if constexpr (IsInteger) squares[chain % 2] += weight * weight;
    store(row + at, weight);
  });
  return {top, total(sums[0] + sums[1]), IsInteger ? total(squares[0] + squares[1]) : 0};
}

template <Precision P>
void attend_in(const PackedHead& head, const Queries& queries) {
  constexpr bool kIsInteger = P == Precision::kInt16;
  const int64_t rows = queries.rows, keys = queries.keys;
  const int64_t query_bytes = row_bytes(head.size, P), score_bytes = row_bytes(keys, Precision::kFp32);
  const int64_t mixed_bytes = row_bytes(head.value_size, Precision::kFp32);
  uint8_t* prepared = scratch(Use::kInner, rows * (query_bytes + score_bytes + mixed_bytes));
  uint8_t *scores = prepared + rows * query_bytes, *mixed = scores + rows * score_bytes;

  float scales[kQueryRows];
  for (int64_t row = 0; row < rows; row++) {
    const float* query = queries.first + row * queries.stride;
    scales[row] = queries.scale * prepare_vector(P, query, head.size, prepared + row * query_bytes).scale;
  }
  const int64_t steps = count_steps(head.size, P);
  multiply_in<P>({P, prepared, rows, query_bytes, head.keys, nullptr, divide_up(keys, kPanel), steps, steps, scores,
                  score_bytes / 4});

  for (int64_t row = 0; row < rows; row++) {
    uint8_t* bytes = scores + row * score_bytes;
    auto* weights = reinterpret_cast<float*>(bytes);
    const float* bias = queries.bias ? queries.bias + row * queries.bias_stride : nullptr;
    const Softmax found = exponentiate<kIsInteger>(weights, keys, scales[row], head.key_scales, bias);
    // In place: each pair of vectors is read before its narrower form is written.
    scales[row] = (kIsInteger ? to_int16(weights, keys, found.squares, bytes).scale : 1) / found.sum;
    if (queries.is_guarded && found.sum != found.sum) {
      std::memset(bytes, 0, static_cast<size_t>(score_bytes));
      scales[row] = 0;
    }
  }
  multiply_in<P>({P, scores, rows, score_bytes, head.values, nullptr, divide_up(head.value_size, kPanel),
                  count_steps(head.length, P), count_steps(keys, P), mixed, mixed_bytes / 4});

  for (int64_t row = 0; row < rows; row++) {
    for (int64_t at = 0; at < head.value_size; at += kLanes) {
      const Words sums = load<Words>(mixed + row * mixed_bytes + 4 * at);
      const Floats x = kIsInteger ? to_floats(sums) * load(head.value_scales + at) : Floats(sums);
      store_some(queries.result + row * queries.result_stride + at, head.value_size - at, x * scales[row]);
    }
  }
}

void attend(const PackedHead& head, const Queries& queries) {
  if (head.precision == Precision::kFp32) return attend_in<Precision::kFp32>(head, queries);
  attend_in<Precision::kInt16>(head, queries);
}

}  // namespace
}  // namespace modelport
