// Work in which each channel stays by itself: depthwise convolution, max pooling, resampling, and sums over positions.
#pragma once

#include "activations.h"

namespace modelport {
namespace {

// A pixel is read once for all the taps of a span. `Taps` is 0 for a max pooling.
template <int Taps, int Stride, bool IsWhole>
INLINE void sweep_vector(const Sweep& job, int64_t channel) {
  constexpr int kTaps = Taps ? Taps : 1, kPixels = (kSweepPositions - 1) * Stride + kTaps;
  const int64_t lanes = IsWhole ? kLanes : job.columns - channel, spacing = job.pixel_stride, stride = job.channels;
  const float* image = job.image + channel;
  Floats x[kSweepPositions];
  const Floats start = Taps ? load_some(job.bias + channel, lanes) : all(-kInfinity);
  UNROLL for (int at = 0; at < kSweepPositions; at++) x[at] = start;
  for (const Span *span = job.spans, *end = span + job.count; span < end; span++) {
    Floats weights[kTaps] = {};
    UNROLL for (int tap = 0; tap < Taps; tap++) {
      weights[tap] = load_some(job.weights + span->weights + tap * stride + channel, lanes);
    }
    auto add_pixels = [&](uint32_t inside) __attribute__((always_inline)) {
      int64_t offset = span->offset;
      _Pragma("GCC unroll 32") for (int pixel = 0; pixel < kPixels; pixel++, offset += spacing) {
        pin_offset(offset);
        if (!(inside >> pixel & 1)) continue;
        Floats value = load_some(image + offset, lanes);
        if constexpr (Taps > 1) pin(value);
        UNROLL for (int tap = 0; tap < kTaps; tap++) {
          const int at = (pixel - tap) / Stride;
          if (pixel < tap || (pixel - tap) % Stride || at >= kSweepPositions) continue;
          x[at] = Taps ? x[at] + value * weights[tap] : value == value ? at_least(x[at], value) : value;
        }
      }
    };
    constexpr uint32_t kAll = (1u << kPixels) - 1;
    IsWhole && span->inside == kAll ? add_pixels(kAll) : add_pixels(span->inside);
  }
  const Bounds bounds = job.bounds;
  const int64_t positions = job.positions;
  float* result = job.result + channel;
  UNROLL for (int at = 0; at < kSweepPositions; at++) {
    if (at < positions) store_some(result + at * stride, lanes, clipped(x[at], bounds));
  }
}

// Where the channels do not fill the last vector, it takes some of those before it again.
template <int Taps, int Stride>
[[gnu::noinline]] void sweep_as(const Sweep& job) {
  if (job.columns < kLanes) return sweep_vector<Taps, Stride, false>(job, 0);
  for (int64_t channel = 0; channel < job.columns; channel += kLanes) {
    sweep_vector<Taps, Stride, true>(job, least(channel, job.columns - kLanes));
  }
}

void sweep(const Sweep& job) {
  if (!job.weights) return sweep_as<0, 1>(job);
  if (job.taps == 1) return sweep_as<1, 1>(job);
  if (job.taps == 3) return job.stride == 1 ? sweep_as<3, 1>(job) : sweep_as<3, 2>(job);
  if (job.taps == 5) return job.stride == 1 ? sweep_as<5, 1>(job) : sweep_as<5, 2>(job);
  job.stride == 1 ? sweep_as<7, 1>(job) : sweep_as<7, 2>(job);
}

// A pixel that has no share is not read, so that its NaN stays out.
void resample(const Resampling& job) {
  const float *upper = job.image + job.line.first, *lower = job.image + job.line.second;
  const int64_t channels = job.channels;
  const float down = job.line.share;
  for (int64_t position = 0; position < job.positions; position++) {
    const Between place = job.places[position];
    float* result = job.result + position * channels;
    if (down == 0 && place.share == 0) {
      for (int64_t at = 0; at < channels; at += kLanes) {
        store_some(result + at, channels - at, load_some(upper + place.first + at, channels - at));
      }
      continue;
    }
    for (int64_t at = 0; at < channels; at += kLanes) {
      const int64_t left = channels - at;
      auto across = [&](const float* line) {
        return load_some(line + place.first + at, left) * (1 - place.share) +
               load_some(line + place.second + at, left) * place.share;
      };
      store_some(result + at, left, across(upper) * (1 - down) + across(lower) * down);
    }
  }
}

// The sums have room for whole vectors.
void sum_columns(const ColumnSums& job) {
  constexpr int kHigh = 8;
  for (int64_t top = 0; top < job.rows; top += kHigh) {
    const int64_t rows = job.rows - top;
    for (int64_t at = 0; at < job.columns; at += kLanes) {
      const int64_t left = job.columns - at;
      const Floats origin = job.is_centred ? load_some(job.first + at, left) : Floats{};
      Floats sum{}, squares{};
      UNROLL for (int row = 0; row < kHigh; row++) {
        if (row >= rows) break;
        const Floats x = load_some(job.first + (top + row) * job.stride + at, left) - origin;
        sum += x;
        squares += x * x;
      }
      store(job.sums + at, top ? sum + load(job.sums + at) : sum);
      store(job.squares + at, top ? squares + load(job.squares + at) : squares);
    }
  }
}

}  // namespace
}  // namespace modelport
