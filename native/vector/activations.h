// The exponential and the activations. The polynomials are least-maximum-error fits. The `Rough` ones are for results
// that are about to be rounded to 8 or 16 bits.
#pragma once

#include "lanes.h"

namespace modelport {
namespace {

constexpr float kLog2E = 1.44269504f;

// For x up to 128, within 1e-7 of its value, or roughly within 1e-4. Below -126.5 it is exactly zero.
template <bool Rough>
INLINE Floats power_of_two(Floats x, float lowest = -127) {
  x = at_least(x, all(lowest));
  const Floats shifted = x + (kRounder + 127);
  const Floats rest = x - (shifted - (kRounder + 127));
  Floats sum;
  if constexpr (Rough) {
    sum = (0.0550087569f * rest + 0.242211384f) * rest + 0.693282993f;
  } else {
    sum = (0.00132647461f * rest + 0.0096715204f) * rest + 0.0555073377f;
    sum = (sum * rest + 0.24022242f) * rest + 0.693146978f;
  }
  return (sum * rest + 1) * Floats(Words(shifted) << 23);
}

// The logarithm of the normal distribution's tail is nearly a parabola. The error is under 1e-6, or roughly 2e-4.
template <bool Rough>
INLINE Floats normal_tail(Floats far) {
  Floats sum;
  if constexpr (Rough) {
    sum = (-0.0299841212f * far - 0.48129187f) * far - 1.1454166f;
  } else {
    sum = (-0.000502864689f * far + 0.00730064765f) * far - 0.0523880098f;
    sum = (sum * far - 0.459368219f) * far - 1.15107016f;
  }
  return power_of_two<Rough>(sum * far - 1);
}

template <bool Rough>
INLINE Floats gelu(Floats x) {
  const Floats tail = normal_tail<Rough>(magnitude(x));
  return x * (x > 0 ? 1 - tail : tail);
}

INLINE Floats clipped(Floats x, Bounds bounds) { return at_most(at_least(x, all(bounds.low)), all(bounds.high)); }

// x / (1 + 2 ** power)
template <bool Rough = false>
INLINE Floats over_one_plus(Floats x, Floats power) {
  return x / (1 + power_of_two<Rough>(at_most(power, all(128))));
}

INLINE Floats sigmoid(Floats x) { return over_one_plus(all(1), -kLog2E * x); }

// Written so that a cubic of zero cannot meet an infinite square.
template <bool Rough>
INLINE Floats swish(Floats x, float slope, float cubic) {
  return over_one_plus<Rough>(x, -kLog2E * (x * (slope + cubic * at_most(x * x, all(1e30f)))));
}

template <Activation Kind, bool Rough>
INLINE Floats activate(Floats x, const Epilogue& epilogue) {
  if constexpr (Kind == Activation::kGelu) return gelu<Rough>(x);
  if constexpr (Kind == Activation::kSwish) return swish<Rough>(x, epilogue.slope, epilogue.cubic);
  return x;
}

// The functions below keep the precision of a small result, by taking the start of their series near zero.

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x;
  const Floats series = ((-17.0f / 315 * square + 2.0f / 15) * square - 1.0f / 3) * square * x + x;
  return square < 0.0625f ? series : 1 - over_one_plus(all(2), 2 * kLog2E * x);
}

// The square of its root, which also reaches the largest floats and the denormal ones.
INLINE Floats exponential(Floats x) {
  const Floats root = power_of_two<false>(at_most(kLog2E / 2 * x, all(128)));
  return root * root;
}

INLINE Floats exponential_less_one(Floats x) {
  const Floats series = ((((x / 720 + 1.0f / 120) * x + 1.0f / 24) * x + 1.0f / 6) * x + 0.5f) * x * x + x;
  return magnitude(x) < 0.25f ? series : exponential(x) - 1;
}

// log((1 + s) / (1 - s)), for s within a third of zero.
INLINE Floats log_of_ratio(Floats s) {
  const Floats square = s * s;
  Floats sum = all(2.0f / 13);
  for (float odd = 11; odd > 0; odd -= 2) sum = sum * square + 2 / odd;
  return sum * s;
}

INLINE Floats logarithm(Floats x) {
  const Ints is_denormal = x < 1.2e-38f;
  const Words bits = Words(is_denormal ? x * 0x1p32f : x);
  const Ints exponent = Ints(bits - 0x3f3504f3u) >> 23;  // From the root of a half, so that the rest is near 1.
  const Floats rest = Floats(bits - (Words(exponent) << 23));
  const Floats whole = to_floats(Words(exponent - (is_denormal & 32))) / kLog2E + log_of_ratio((rest - 1) / (rest + 1));
  return x == 0 ? all(-kInfinity) : x == kInfinity ? x : x > 0 ? whole : all(__builtin_nanf(""));
}

INLINE Floats softplus(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return at_least(x, Floats{}) + log_of_ratio(small / (2 + small));
}

// Away from zero it follows from the normal distribution's tail.
INLINE Floats error_function(Floats x) {
  const Floats square = x * x, outer = 1 - 2 * normal_tail<false>(1.41421356f * magnitude(x));
  const Floats inner = ((((-square / 1320 + 1.0f / 216) * square - 1.0f / 42) * square + 0.1f) * square - 1.0f / 3);
  return square < 0.36f ? 1.12837917f * (inner * square * x + x) : x < 0 ? -outer : outer;
}

// Multiples of pi are taken off in three pieces, whose first two products are exact up to this angle.
constexpr float kLargestAngle = 8192;

INLINE Floats sine(Floats x, bool is_cosine) {
  const float quarter = is_cosine ? 0.5f : 0;
  const Floats shifted = (x * 0.318309886f + quarter) + kRounder, turns = (shifted - kRounder) - quarter;
  const Floats rest = ((x - turns * 3.140625f) - turns * 9.67502594e-4f) - turns * 1.50995799e-7f, square = rest * rest;
  Floats sum = all(1);
  for (float even = 12; even > 0; even -= 2) sum = 1 - sum * square * (1 / (even * (even + 1)));
  Floats result = Floats(Words(sum * rest) ^ (Words(shifted) << 31));
  if (largest(magnitude(x) < kLargestAngle ? Floats{} : all(1)) > 0) {
    for (int lane = 0; lane < kLanes; lane++) {
      if (__builtin_fabsf(x[lane]) < kLargestAngle) continue;
      result[lane] = is_cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
    }
  }
  return result;
}

}  // namespace
}  // namespace modelport
