// The exponential and the activations. The polynomials are least-maximum-error fits. The `Rough` ones are for results
// that are about to be rounded to 8 or 16 bits.
#pragma once

#include "lanes.h"

namespace modelport {
namespace {

constexpr float kLog2E = 1.44269504f;

// For x up to 128, within 1e-7 of its value, or roughly within 1e-4. Below -126.5 it is exactly zero.
template <bool Rough>
INLINE Floats power_of_two(Floats x) {
  x = at_least(x, all(-127));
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
INLINE Floats gelu(Floats x) {
  const Floats far = Floats(Words(x) & 0x7fffffffu);
  Floats sum;
  if constexpr (Rough) {
    sum = (-0.0299841212f * far - 0.48129187f) * far - 1.1454166f;
  } else {
    sum = (-0.000502864689f * far + 0.00730064765f) * far - 0.0523880098f;
    sum = (sum * far - 0.459368219f) * far - 1.15107016f;
  }
  const Floats tail = power_of_two<Rough>(sum * far - 1);
  return x * (x > 0 ? 1 - tail : tail);
}

template <Activation Kind, bool Rough>
INLINE Floats activate(Floats x, const Epilogue& epilogue) {
  if constexpr (Kind == Activation::kGelu) return gelu<Rough>(x);
  if constexpr (Kind == Activation::kSwish) {
    // Written so that a cubic of zero cannot meet an infinite square.
    const Floats inner = x * (epilogue.slope + epilogue.cubic * at_most(x * x, all(1e30f)));
    return x / (1 + power_of_two<Rough>(at_most(-kLog2E * inner, all(128))));
  }
  return x;
}

}  // namespace
}  // namespace modelport
