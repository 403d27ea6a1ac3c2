// Stockham's fast Fourier transform, with a frame in each lane. So every length vectorises alike, no frame's rounding
// reaches another, and the result comes out with the frames last, as models want it.
#pragma once

#include "../scratch.h"
#include "lanes.h"

#define UNROLL_FEW _Pragma("GCC unroll 5")

namespace modelport {
namespace {

struct Complex {
  Floats real, imaginary;

  Complex() = default;
  INLINE Complex(Floats first, Floats second) : real(first), imaginary(second) {}
  // GCC's own copy goes in 16-byte pieces, and reading a whole vector back from those stalls.
  INLINE Complex(const Complex& other) : real(other.real), imaginary(other.imaginary) {}
  INLINE void operator=(const Complex& other) { real = other.real, imaginary = other.imaginary; }
};

INLINE Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imaginary + b.imaginary}; }
INLINE Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imaginary - b.imaginary}; }
INLINE Complex operator*(Complex a, float factor) { return {a.real * factor, a.imaginary * factor}; }
INLINE Complex times_i(Complex a) { return {-a.imaginary, a.real}; }

INLINE Complex turned(Complex a, const FourierPlan& plan, int64_t turn) {
  return a * plan.cosines[turn] + times_i(a) * plan.sines[turn];
}

// The transform of `radix` points, in place.
INLINE void butterfly(const FourierPlan& plan, int64_t radix, Complex* x) {
  if (radix == 2) {
    const Complex sum = x[0] + x[1];
    x[1] = x[0] - x[1];
    x[0] = sum;
  } else if (radix == 4) {
    const Complex even = x[0] + x[2], odd = x[1] + x[3], near = x[0] - x[2], far = times_i(x[1] - x[3]);
    x[0] = even + odd;
    x[1] = near - far;
    x[2] = even - odd;
    x[3] = near + far;
  } else {
    // Opposite points share their cosines and sines, which spares three quarters of the work.
    const int64_t half = radix / 2, unit = plan.length / radix;
    const Complex first = x[0];
    Complex sums[kLargestRadix / 2 + 1], differences[kLargestRadix / 2 + 1];
    UNROLL_FEW for (int64_t point = 1; point <= half; point++) {
      sums[point] = x[point] + x[radix - point];
      differences[point] = x[point] - x[radix - point];
      x[0] = x[0] + sums[point];
    }
    UNROLL_FEW for (int64_t bin = 1; bin <= half; bin++) {
      Complex even = first, odd{};
      for (int64_t point = 1, turn = bin; point <= half; point++, turn += turn + bin < radix ? bin : bin - radix) {
        even = even + sums[point] * plan.cosines[turn * unit];
        odd = odd + differences[point] * plan.sines[turn * unit];
      }
      x[bin] = even + times_i(odd);
      x[radix - bin] = even - times_i(odd);
    }
  }
}

// Splits each of `done` interleaved transforms into `radix` shorter ones.
INLINE void split(const FourierPlan& plan, int64_t radix, int64_t done, const Complex* source, Complex* target) {
  const int64_t rest = plan.points / (done * radix), unit = plan.length / plan.points * done;
  for (int64_t place = 0; place < rest; place++) {
    for (int64_t which = 0; which < done; which++) {
      Complex x[kLargestRadix];
      x[0] = source[which + done * place];
      UNROLL_FEW for (int64_t point = 1; point < radix; point++) x[point] =
          source[which + done * (place + rest * point)];
      butterfly(plan, radix, x);
      Complex* first = target + which + done * radix * place;
      first[0] = x[0];
      UNROLL_FEW for (int64_t bin = 1; bin < radix; bin++) first[done * bin] = turned(x[bin], plan, bin * place * unit);
    }
  }
}

// An even length puts its even samples in the real parts, and its odd ones in the imaginary parts.
INLINE void read_frames(const FourierPlan& plan, const float* signal, const float* window, int64_t frames,
                        Complex* points) {
  const float* starts[kLanes];
  for (int lane = 0; lane < kLanes; lane++) starts[lane] = signal + least(lane, frames - 1) * plan.hop;
  auto read = [&](int64_t sample) {
    Floats x{};
    UNROLL for (int lane = 0; lane < kLanes; lane++) x[lane] = starts[lane][sample];
    return x * window[sample];
  };
  for (int64_t point = 0; point < plan.points; point++) {
    points[point] = plan.length % 2 ? Complex{read(point), Floats{}} : Complex{read(2 * point), read(2 * point + 1)};
  }
}

INLINE Complex read_bin(const FourierPlan& plan, const Complex* points, int64_t bin) {
  if (plan.length % 2) return points[bin];
  const int64_t place = bin < plan.points ? bin : bin - plan.points;
  const Complex own = points[place], opposite = points[place ? plan.points - place : 0];
  const Complex mirrored{opposite.real, -opposite.imaginary};
  return (own + mirrored - turned(times_i(own - mirrored), plan, bin)) * 0.5f;
}

void transform(const FourierPlan& given, const float* signal, const float* window, int64_t frames, float* result,
               int64_t stride) {
  const FourierPlan plan = given;  // No store can change a copy, so its fields stay in registers.
  auto* source = reinterpret_cast<Complex*>(scratch(Use::kInner, 2 * plan.points * int64_t{sizeof(Complex)}));
  Complex* target = source + plan.points;
  read_frames(plan, signal, window, frames, source);
  const int64_t* radix = plan.radices;
  for (int64_t done = 1; done < plan.points; done *= *radix++) {
    // The usual radices are spelt out, so that the compiler unrolls each.
    if (*radix == 4) {
      split(plan, 4, done, source, target);
    } else if (*radix == 2) {
      split(plan, 2, done, source, target);
    } else if (*radix == 3) {
      split(plan, 3, done, source, target);
    } else if (*radix == 5) {
      split(plan, 5, done, source, target);
    } else {
      split(plan, *radix, done, source, target);
    }
    Complex* spent = source;
    source = target;
    target = spent;
  }
  for (int64_t bin = 0; bin < plan.bins; bin++) {
    const Complex x = read_bin(plan, source, bin);
    if (plan.is_power) {
      store_some(result + bin * stride, frames, x.real * x.real + x.imaginary * x.imaginary);
    } else {
      // Adding zero turns minus zero into zero, whose phase is the same in every runtime.
      store_some(result + bin * stride, frames, x.real + 0.0f);
      store_some(result + (plan.bins + bin) * stride, frames, x.imaginary + 0.0f);
    }
  }
}

}  // namespace
}  // namespace modelport
