// Keys and values as they lie in a KV cache, a row for each position, in floats of 32 or 16 bits.
#pragma once

#include "../scratch.h"
#include "heads.h"

namespace modelport {
namespace {

using Fp16s = uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Floats from_fp16(Fp16s narrow) {
#if defined(WITH_AVX2) && defined(__F16C__)
  return Floats(_mm256_cvtph_ps(__m128i(narrow)));
#elif defined(WITH_AVX512) && defined(__AVX512F__)
  return Floats(_mm512_cvtph_ps(__m256i(narrow)));
#elif defined(WITH_NEON_DOT)
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(narrow))));
#else
  const Words bits = __builtin_convertvector(narrow, Words), size = (bits & 0x7fffu) << 13;
  const Words finite = Words(Floats(size) * 0x1p112f);
  return Floats((size >= 0x0f800000u ? size | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
#endif
}

// To the nearest, and ties to even. Adding a power of two that is 13 bits larger makes the CPU do that rounding.
INLINE Fp16s to_fp16(Floats x) {
  const Words bits = Words(x);
  const Floats size = Floats(bits & 0x7fffffffu);
  const Floats rounder = Floats(Words(at_least(size, all(0x1p-14f))) & 0x7f800000u) * 0x1p13f;
  const Floats rounded = (size + rounder) - rounder;
  const Words tiny = nearest(rounded * 0x1p24f), normal = (Words(rounded) >> 13) - (112u << 10);
  Words narrow = rounded < 0x1p-14f ? tiny : normal;
  narrow = size < 65520.0f ? narrow : Words{} + 0x7c00u;
  narrow = x == x ? narrow : Words{} + 0x7e00u;
  return __builtin_convertvector(narrow | ((bits >> 16) & 0x8000u), Fp16s);
}

INLINE Floats load_items(const float* source, int64_t left) { return load_some(source, left); }

INLINE Floats load_items(const uint16_t* source, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return from_fp16(load<Fp16s>(source));
  Fp16s narrow{};
  for (int lane = 0; lane < left; lane++) narrow[lane] = source[lane];
  return from_fp16(narrow);
}

void narrow_row(const float* row, int64_t size, uint16_t* result) {
  for (int64_t at = 0; at < size; at += kLanes) {
    const Fp16s narrow = to_fp16(load_some(row + at, size - at));
    if (size - at >= kLanes) {
      store(result + at, narrow);
    } else {
      for (int lane = 0; lane < size - at; lane++) result[at + lane] = narrow[lane];
    }
  }
}

void widen_row(const uint16_t* row, int64_t size, float* result) {
  for (int64_t at = 0; at < size; at += kLanes) store_some(result + at, size - at, load_items(row + at, size - at));
}

void rotate(const float* row, int64_t size, const Angles& angles, float* result) {
  const int64_t half = angles.count / 2;
  for (int64_t at = 0; at < half; at += kLanes) {
    const int64_t left = half - at, other = half + at;
    const Floats x = load_some(row + at, left), y = load_some(row + other, left);
    store_some(result + at, left, x * load_some(angles.cosines + at, left) - y * load_some(angles.sines + at, left));
    store_some(result + other, left,
               y * load_some(angles.cosines + other, left) + x * load_some(angles.sines + other, left));
  }
  std::memcpy(result + 2 * half, row + 2 * half, static_cast<size_t>(size - 2 * half) * 4);
}

// Lane k of the result is the total of vector k.
INLINE Floats totals(Floats (&vectors)[kLanes]) {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    UNROLL for (int at = 0; at < half; at++) {
      const Floats one = vectors[at], other = vectors[at + half];
      const Floats kept = (numbers & half) == 0 ? one : other, passed = (numbers & half) == 0 ? other : one;
      Floats swapped{};
      UNROLL for (int lane = 0; lane < kLanes; lane++) swapped[lane] = passed[lane ^ half];
      vectors[at] = kept + swapped;
    }
  }
  return vectors[0];
}

INLINE void fetch_rows_ahead(const void* rows, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLine) fetch_ahead(static_cast<const uint8_t*>(rows) + at);
}

// Any other way to say these two makes GCC keep the sums in memory.
template <int Rows, int Columns>
INLINE void clear(Floats (&sums)[Rows][Columns]) {
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int column = 0; column < Columns; column++) sums[row][column] = Floats{};
  }
}

INLINE Floats added(Floats sum, Floats one, Floats other) {
  sum += one * other;
  pin(sum);
  return sum;
}

// Heads that share keys go together, so each key is read and widened once. So many vectors then fill the registers.
template <int Rows>
constexpr int kAbreast = Rows == 1 ? 8 : 4;

template <typename Item, int Rows>
void score_keys(const float* queries, const Item* keys, int64_t count, int64_t size, float* scores, int64_t stride) {
  constexpr int kKeys = kAbreast<Rows> < kLanes ? kAbreast<Rows> : kLanes;
  int64_t key = 0;
  for (; size % kLanes == 0 && key + kLanes <= count; key += kLanes) {
    Floats sums[Rows][kLanes];
    UNROLL for (int first = 0; first < kLanes; first += kKeys) {
      const Item* rows = keys + (key + first) * size;
      fetch_rows_ahead(rows, kKeys * size * static_cast<int64_t>(sizeof(Item)));
      Floats some[Rows][kKeys];
      clear(some);
      for (int64_t at = 0; at < size; at += kLanes) {
        Floats parts[Rows];
        UNROLL for (int row = 0; row < Rows; row++) parts[row] = load(queries + row * size + at);
        UNROLL for (int each = 0; each < kKeys; each++) {
          const Floats items = load_items(rows + each * size + at, kLanes);
          UNROLL for (int row = 0; row < Rows; row++) some[row][each] = added(some[row][each], parts[row], items);
        }
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int each = 0; each < kKeys; each++) sums[row][first + each] = some[row][each];
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) store(scores + row * stride + key, totals(sums[row]));
  }
  for (; key < count; key++) {
    for (int row = 0; row < Rows; row++) {
      Floats sum{};
      for (int64_t at = 0; at < size; at += kLanes) {
        sum += load_some(queries + row * size + at, size - at) * load_items(keys + key * size + at, size - at);
      }
      scores[row * stride + key] = total(sum);
    }
  }
}

// Takes the channels from `at` on, as many at a time as it can. If it `adds`, the sums go on from those in `result`.
template <typename Item, int Rows, int Vectors = kAbreast<Rows>>
void mix_values(const float* weights, int64_t stride, const Item* values, int64_t count, int64_t size, float* result,
                bool adds = false, int64_t at = 0) {
  for (; Vectors == 1 ? at < size : at + Vectors * kLanes <= size; at += Vectors * kLanes) {
    const int64_t left = Vectors == 1 ? size - at : kLanes;
    Floats sums[Rows][Vectors];
    clear(sums);
    if (adds) {
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int part = 0; part < Vectors; part++) {
          sums[row][part] = load_some(result + row * size + at + part * kLanes, left);
        }
      }
    }
    for (int64_t key = 0; key < count; key++) {
      const Item* items = values + key * size + at;
      if (!at) fetch_rows_ahead(items, size * static_cast<int64_t>(sizeof(Item)));
      Floats shares[Rows];
      UNROLL for (int row = 0; row < Rows; row++) shares[row] = all(weights[row * stride + key]);
      UNROLL for (int part = 0; part < Vectors; part++) {
        const Floats value = load_items(items + part * kLanes, left);
        UNROLL for (int row = 0; row < Rows; row++) sums[row][part] = added(sums[row][part], shares[row], value);
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int part = 0; part < Vectors; part++) {
        store_some(result + row * size + at + part * kLanes, left, sums[row][part]);
      }
    }
  }
  if constexpr (Vectors > 1)
    mix_values<Item, Rows, Vectors / 2>(weights, stride, values, count, size, result, adds, at);
}

template <typename Item, int Rows = 3>
void attend_in_cache(const CachedHead& head, const Queries& queries, Softmax* found, int64_t first = 0) {
  const int64_t stride = row_bytes(queries.keys, Precision::kFp32) / 4;
  auto* scores = reinterpret_cast<float*>(scratch(Use::kInner, 4 * Rows * stride));
  for (; first + Rows <= queries.rows; first += Rows) {
    const float* rows = queries.first + first * head.size;
    score_keys<Item, Rows>(rows, static_cast<const Item*>(head.keys), queries.keys, head.size, scores, stride);
    for (int row = 0; row < Rows; row++) {
      const float* bias = queries.bias ? queries.bias + (first + row) * queries.bias_stride : nullptr;
      found[first + row] = exponentiate<false>(scores + row * stride, queries.keys, queries.scale, nullptr, bias);
    }
    mix_values<Item, Rows>(scores, stride, static_cast<const Item*>(head.values), queries.keys, head.value_size,
                           queries.result + first * head.value_size);
  }
  if constexpr (Rows > 1) {
    if (first < queries.rows) attend_in_cache<Item, Rows - 1>(head, queries, found, first);
  }
}

void attend_cached(const CachedHead& head, const Queries& queries, Softmax* found) {
  head.is_fp16 ? attend_in_cache<uint16_t>(head, queries, found) : attend_in_cache<float>(head, queries, found);
}

// A page is scored in whole vectors. What lies past the last key is never used.
template <typename Item, int Rows = 3>
void attend_in_pages(const CachedHead* pages, const Queries& queries, Softmax* found, int64_t first = 0) {
  const int64_t stride = round_up(queries.keys, kPagePositions), size = pages->size, value_size = pages->value_size;
  auto* scores = reinterpret_cast<float*>(scratch(Use::kInner, 4 * Rows * stride));
  for (; first + Rows <= queries.rows; first += Rows) {
    for (int64_t at = 0; at < queries.keys; at += kPagePositions) {
      const CachedHead* page = pages + at / kPagePositions;
      if (at + kPagePositions < queries.keys) {
        for (uintptr_t line = 0; line < kBytesAhead; line += kLine) {
          __builtin_prefetch(static_cast<const uint8_t*>(page[1].keys) + line);
        }
      }
      const int64_t count = round_up(least(kPagePositions, queries.keys - at), kLanes);
      score_keys<Item, Rows>(queries.first + first * size, static_cast<const Item*>(page->keys), count, size,
                             scores + at, stride);
    }
    for (int row = 0; row < Rows; row++) {
      const float* bias = queries.bias ? queries.bias + (first + row) * queries.bias_stride : nullptr;
      found[first + row] = exponentiate<false>(scores + row * stride, queries.keys, queries.scale, nullptr, bias);
    }
    for (int64_t at = 0; at < queries.keys; at += kPagePositions) {
      mix_values<Item, Rows>(scores + at, stride, static_cast<const Item*>(pages[at / kPagePositions].values),
                             least(kPagePositions, queries.keys - at), value_size, queries.result + first * value_size,
                             at > 0);
    }
  }
  if constexpr (Rows > 1) {
    if (first < queries.rows) attend_in_pages<Item, Rows - 1>(pages, queries, found, first);
  }
}

void attend_paged(const CachedHead* pages, const Queries& queries, Softmax* found) {
  pages->is_fp16 ? attend_in_pages<uint16_t>(pages, queries, found) : attend_in_pages<float>(pages, queries, found);
}

}  // namespace
}  // namespace modelport
