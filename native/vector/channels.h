// One position of a max pooling or a depthwise convolution.
#pragma once

#include "epilogue.h"

namespace modelport {
namespace {

void pool(const Taps& taps, float* result) {
  for (int64_t at = 0; at < taps.channels; at += kLanes) {
    const int64_t left = taps.channels - at;
    Floats best = all(-kInfinity);
    for (int64_t tap = 0; tap < taps.count; tap++) {
      const Floats x = load_some(taps.pixels[tap] + at, left);
      best = x == x ? at_least(best, x) : x;
    }
    store_some(result + at, left, best);
  }
}

void filter(const Taps& taps, const float* weights, const float* bias, const Epilogue& how, float* result) {
  for (int64_t at = 0; at < taps.channels; at += kLanes) {
    const int64_t left = taps.channels - at;
    Floats x = load_some(bias + at, left);
    for (int64_t tap = 0; tap < taps.count; tap++) {
      x += load_some(taps.pixels[tap] + at, left) * load_some(weights + taps.numbers[tap] * taps.channels + at, left);
    }
    if (how.activation == Activation::kGelu) x = activate<Activation::kGelu, false>(x, how);
    if (how.activation == Activation::kSwish) x = activate<Activation::kSwish, false>(x, how);
    store_some(result + at, left, clipped(x, how));
  }
}

}  // namespace
}  // namespace modelport
