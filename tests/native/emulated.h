// Included ahead of a path for AVX-512 or VNNI, so that it runs on any x86 with AVX2. SIMDe computes each instruction
// by its specification.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>

#define WIDE(vector) ((simde__m512i)(vector))
#define NARROW(vector) ((simde__m256i)(vector))

// Out of line, or compiling the unrolled tiles would take minutes.
template <auto Function, typename... Vectors>
[[gnu::noinline]] static auto emulated(Vectors... vectors) {
  return Function(vectors...);
}

#define _mm512_dpbusd_epi32(s, a, b) emulated<simde_mm512_dpbusd_epi32>(WIDE(s), WIDE(a), WIDE(b))
#define _mm512_dpwssd_epi32(s, a, b) emulated<simde_mm512_dpwssd_epi32>(WIDE(s), WIDE(a), WIDE(b))
#define _mm256_dpbusd_avx_epi32(s, a, b) emulated<simde_mm256_dpbusd_epi32>(NARROW(s), NARROW(a), NARROW(b))
#define _mm256_dpwssd_avx_epi32(s, a, b) emulated<simde_mm256_dpwssd_epi32>(NARROW(s), NARROW(a), NARROW(b))
#define _mm512_dpbf16_ps(s, a, b) emulated<simde_mm512_dpbf16_ps>(s, (simde__m512bh)(a), (simde__m512bh)(b))
#define _mm512_madd_epi16(a, b) emulated<simde_mm512_madd_epi16>(WIDE(a), WIDE(b))
#define _mm512_maddubs_epi16(a, b) emulated<simde_mm512_maddubs_epi16>(WIDE(a), WIDE(b))
#define _mm512_max_ps emulated<simde_mm512_max_ps>
#define _mm512_min_ps emulated<simde_mm512_min_ps>

// SIMDe lacks this one. It is its AVX2 form, twice.
[[maybe_unused]] static __m512i widened_in_halves(__m256i bytes) {
  const __m256i halves[2] = {_mm256_cvtepu8_epi16(_mm256_extracti128_si256(bytes, 0)),
                             _mm256_cvtepu8_epi16(_mm256_extracti128_si256(bytes, 1))};
  return __builtin_bit_cast(__m512i, halves);
}
#define _mm512_cvtepu8_epi16 widened_in_halves
