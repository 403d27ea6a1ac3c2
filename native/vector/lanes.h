// Vectors, and the few operations on them that differ between instruction sets. The rest of this folder is written once
// in terms of these. The build defines WITH_AVX2, WITH_AVX512, WITH_VNNI, WITH_BF16, WITH_NEON_DOT or WITH_I8MM.
//
// All in this folder has internal linkage, and uses no template of the standard library: the linker keeps one copy of
// those, which might be the one that was compiled for AVX-512.
#pragma once

#include <cstring>

#include "../path.h"

#if defined(WITH_AVX2) || defined(WITH_AVX512)
// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(WITH_NEON_DOT)
#include <arm_neon.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 16")

namespace modelport {
namespace {

// A tile's sums take 24 of 32 registers, or 12 of 16.
#if defined(WITH_AVX512)
constexpr int kLanes = 16, kTileRows = 6, kTilePanels = 4;
using Native = __m512i;
#define X86(name) _mm512_##name
#elif defined(WITH_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kTilePanels = 1;
using Native = __m256i;
#define X86(name) _mm256_##name
#else
constexpr int kLanes = 4, kTileRows = 6, kTilePanels = 1;
#endif

#if defined(X86) || defined(WITH_NEON_DOT)
constexpr bool kIsPortable = false;
#else
constexpr bool kIsPortable = true;
#endif
#if defined(WITH_BF16)
constexpr bool kHasBf16 = true;
#else
constexpr bool kHasBf16 = false;
#endif

// Sums are unsigned, so that wild weights wrap around and are no undefined behaviour.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedHalves = int16_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <typename Vector = Floats>
INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

INLINE Floats all(float value) { return value - Floats{}; }

INLINE Ints first_lanes(int64_t count) {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers < static_cast<int32_t>(count);
}

// Of the next `left` numbers, as many as a vector holds. The other lanes get zeros.
INLINE Floats load_some(const float* source, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(source);
#if defined(WITH_AVX512) && defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(_mm512_movepi32_mask(Native(first_lanes(left))), source);
#elif defined(WITH_AVX2)
  return _mm256_maskload_ps(source, Native(first_lanes(left)));
#else
  Floats vector{};
  for (int lane = 0; lane < left; lane++) vector[lane] = source[lane];
  return vector;
#endif
}

INLINE void store_some(float* target, int64_t left, Floats vector) {
  if (__builtin_expect(left >= kLanes, 1)) return store(target, vector);
#if defined(WITH_AVX512) && defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, _mm512_movepi32_mask(Native(first_lanes(left))), vector);
#elif defined(WITH_AVX2)
  _mm256_maskstore_ps(target, Native(first_lanes(left)), vector);
#else
  for (int lane = 0; lane < left; lane++) target[lane] = vector[lane];
#endif
}

// The first `left` lanes of `vector`, and the others of `fill`.
INLINE Floats keep_some(Floats vector, int64_t left, Floats fill) {
  if (__builtin_expect(left >= kLanes, 1)) return vector;
  return first_lanes(left) ? vector : fill;
}

// A NaN in `value` comes through.
INLINE Floats at_least(Floats value, Floats bound) {
#if defined(X86)
  return X86(max_ps)(bound, value);
#else
  return value < bound ? bound : value;
#endif
}

INLINE Floats at_most(Floats value, Floats bound) {
#if defined(X86)
  return X86(min_ps)(bound, value);
#else
  return value > bound ? bound : value;
#endif
}

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffffu); }

INLINE Floats square_root(Floats x) {
#if defined(WITH_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(WITH_AVX512) && defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Lanes are counted through both vectors.
INLINE Floats shuffle(Floats first, Floats second, Ints lanes) {
#if defined(__clang__)
  Floats result;
  UNROLL for (int at = 0; at < kLanes; at++) result[at] = (lanes[at] < kLanes ? first : second)[lanes[at] % kLanes];
  return result;
#else
  return __builtin_shuffle(first, second, lanes);
#endif
}

template <typename Join>
INLINE float reduce(Floats vector, Join join) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    Floats swapped{};
    UNROLL for (int lane = 0; lane < kLanes; lane++) swapped[lane] = vector[lane ^ half];
    vector = join(vector, swapped);
  }
  return vector[0];
}

INLINE float total(Floats vector) {
  return reduce(vector, [](Floats one, Floats other) { return one + other; });
}
INLINE float largest(Floats vector) {
  return reduce(vector, [](Floats one, Floats other) { return at_least(one, other); });
}

INLINE Floats to_floats(Words sums) { return __builtin_convertvector(Ints(sums), Floats); }

// Adding this leaves a float's nearest integer in its lowest 22 bits.
constexpr float kRounder = 12582912.0f;

INLINE Words nearest(Floats value) { return Words(value + kRounder) - Words(all(kRounder)); }

// Four vectors of numbers in 0..255.
INLINE void store_bytes(uint8_t* target, const Words (&numbers)[4]) {
#if defined(WITH_AVX2)
  const Native first = _mm256_packs_epi32(Native(numbers[0]), Native(numbers[1]));
  const Native second = _mm256_packs_epi32(Native(numbers[2]), Native(numbers[3]));
  const Native order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store(target, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
#else
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  UNROLL for (int part = 0; part < 4; part++) {
    store(target + part * kLanes, __builtin_convertvector(numbers[part], Narrow));
  }
#endif
}

// Two vectors of numbers that fit in 16 bits with a sign.
INLINE void store_halves(uint8_t* target, Words first, Words second) {
#if defined(WITH_AVX2)
  store(target, _mm256_permute4x64_epi64(_mm256_packs_epi32(Native(first), Native(second)), 0xd8));
#else
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  store(target, __builtin_convertvector(first, Narrow));
  store(target + 2 * kLanes, __builtin_convertvector(second, Narrow));
#endif
}

INLINE Halves load_widened(const uint8_t* source) {
#if defined(WITH_AVX2)
  return Halves(_mm256_cvtepu8_epi16(load<__m128i>(source)));
#elif defined(WITH_AVX512)
  return Halves(_mm512_cvtepu8_epi16(load<__m256i>(source)));
#else
  using Narrow = uint8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(source), Halves);
#endif
}

// Makes the compiler compute a value here. It would otherwise reorder a tile's sums, and run out of registers.
template <typename Vector>
INLINE void pin([[maybe_unused]] Vector& vector) {
#if defined(__AVX512F__) || (defined(WITH_AVX2) && defined(__AVX2__))
  asm volatile("" : "+v"(vector));
#elif defined(WITH_NEON_DOT)
  asm volatile("" : "+w"(vector));
#endif
}

// The same for an offset that grows step by step, of which it would otherwise keep every multiple.
INLINE void pin_offset(int64_t& offset) { asm volatile("" : "+r"(offset)); }

// In each half, two unsigned bytes times two signed ones. The sum must fit.
INLINE Halves pair_sums(Words inputs, Words weights) {
#if defined(X86)
  return Halves(X86(maddubs_epi16)(Native(inputs), Native(weights)));
#else
  const Halves even = Halves(SignedHalves(Halves(weights) << 8) >> 8), odd = Halves(SignedHalves(weights) >> 8);
  return (Halves(inputs) & 255) * even + (Halves(inputs) >> 8) * odd;
#endif
}

// Each of these adds to a lane the products of the numbers in the same lane of the two others.
INLINE Words dot_int16(Words sums, Words inputs, Words weights) {
#if defined(WITH_VNNI) && defined(WITH_AVX512)
  return Words(_mm512_dpwssd_epi32(Native(sums), Native(inputs), Native(weights)));
#elif defined(WITH_VNNI)
  return Words(_mm256_dpwssd_avx_epi32(Native(sums), Native(inputs), Native(weights)));
#elif defined(X86)
  return sums + Words(X86(madd_epi16)(Native(inputs), Native(weights)));
#else
  auto even = [](Words pairs) { return Words(Ints(pairs << 16) >> 16); };
  auto odd = [](Words pairs) { return Words(Ints(pairs) >> 16); };
  return sums + even(inputs) * even(weights) + odd(inputs) * odd(weights);
#endif
}

// ARM's dot product wants signed bytes on both sides.
#if defined(WITH_NEON_DOT)
constexpr int kByteOffset = 128;
#else
constexpr int kByteOffset = 0;
#endif

INLINE Words dot_int8(Words sums, Words inputs, Words weights) {
#if defined(WITH_VNNI) && defined(WITH_AVX512)
  return Words(_mm512_dpbusd_epi32(Native(sums), Native(inputs), Native(weights)));
#elif defined(WITH_VNNI)
  return Words(_mm256_dpbusd_avx_epi32(Native(sums), Native(inputs), Native(weights)));
#elif defined(WITH_NEON_DOT)
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(inputs), int8x16_t(weights)));
#else
  // Two products could saturate 16 bits, so they go one at a time.
  const Words ones = Words{} + 0x00010001u;
  sums = dot_int16(sums, Words(pair_sums(inputs & 0x00ff00ffu, weights)), ones);
  return dot_int16(sums, Words(pair_sums(inputs & 0xff00ff00u, weights)), ones);
#endif
}

INLINE Words dot_bf16(Words sums, Words inputs, Words weights) {
#if defined(WITH_BF16)
  return Words(_mm512_dpbf16_ps(Floats(sums), (__m512bh)inputs, (__m512bh)weights));
#else
  const Floats even = Floats(sums) + Floats(inputs << 16) * Floats(weights << 16);
  return Words(even + Floats(inputs & 0xffff0000u) * Floats(weights & 0xffff0000u));
#endif
}

INLINE Words dot_fp32(Words sums, Words inputs, Words weights) {
  return Words(Floats(sums) + Floats(inputs) * Floats(weights));
}

}  // namespace
}  // namespace modelport
