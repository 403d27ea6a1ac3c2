// The transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, 1, -1, 2, -2 and infinity, with a channel in each
// lane.
#pragma once

#include "activations.h"

namespace modelport {
namespace {

// Six pixels in a line, `step` apart, to six points.
INLINE void to_points(Floats* x, int step) {
  const Floats a = x[0], b = x[step], c = x[2 * step], d = x[3 * step], e = x[4 * step], f = x[5 * step];
  const Floats near_even = e - 4 * c, near_odd = d - 4 * b, far_even = e - c, far_odd = 2 * (d - b);
  x[0] = 4 * (a - c) + far_even;
  x[step] = near_even + near_odd;
  x[2 * step] = near_even - near_odd;
  x[3 * step] = far_even + far_odd;
  x[4 * step] = far_even - far_odd;
  x[5 * step] = (f - d) - 2 * far_odd;
}

// Six points to four pixels, in the first four places.
INLINE void to_pixels(Floats* x, int step) {
  const Floats near_even = x[step] + x[2 * step], near_odd = x[step] - x[2 * step];
  const Floats far_even = x[3 * step] + x[4 * step], far_odd = x[3 * step] - x[4 * step];
  x[0] += near_even + far_even;
  x[step] = near_odd + 2 * far_odd;
  x[2 * step] = near_even + 4 * far_even;
  x[3 * step] = near_odd + 8 * far_odd + x[5 * step];
}

void spread_square(const float* corner, int64_t line_stride, int64_t channels, float* points, int64_t stride) {
  for (int64_t at = 0; at < channels; at += kLanes) {
    Floats x[kPoints];
    for (int line = 0; line < 6; line++) {
      UNROLL for (int place = 0; place < 6; place++) {
        x[6 * line + place] = load(corner + line * line_stride + place * channels + at);
      }
      to_points(x + 6 * line, 1);
    }
    for (int column = 0; column < 6; column++) {
      Floats line_of[6];
      UNROLL for (int line = 0; line < 6; line++) line_of[line] = x[6 * line + column];
      to_points(line_of, 1);
      UNROLL for (int line = 0; line < 6; line++) store(points + (6 * line + column) * stride + at, line_of[line]);
    }
  }
}

void gather_square(const PointSums& points, const float* bias, Bounds bounds, const Square& to) {
  const PointSums sums = points;
  const Square square = to;
  for (int64_t at = 0; at < square.columns; at += kLanes) {
    Floats x[kPoints];
    for (int line = 0; line < 6; line++) {
      UNROLL for (int point = 6 * line; point < 6 * line + 6; point++) {
        const Floats scale =
            load(sums.column_scales + point * sums.column_scales_stride + at) * sums.scales[point].scale;
        x[point] = to_floats(load<Words>(sums.first + point * sums.stride + at)) * scale;
      }
      to_pixels(x + 6 * line, 1);
    }
    const Floats term = load(bias + at);
    for (int column = 0; column < square.width; column++) {
      Floats line_of[6];
      UNROLL for (int line = 0; line < 6; line++) line_of[line] = x[6 * line + column];
      to_pixels(line_of, 1);
      float* target = square.first + column * square.pixel_stride + at;
      UNROLL for (int line = 0; line < kSquare; line++) {
        if (line >= square.lines) break;
        store_some(target + line * square.line_stride, square.columns - at, clipped(line_of[line] + term, bounds));
      }
    }
  }
}

}  // namespace
}  // namespace modelport
