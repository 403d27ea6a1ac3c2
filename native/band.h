// A rectangle of a convolution's input, with its padding, in working memory.
#pragma once

#include <cstring>

#include "chain.h"
#include "window.h"

namespace modelport {

struct Band {
  int64_t image, top, left, lines, width;
  int64_t pixel_floats;  // At least the channels. The others are zeros.

  int64_t floats() const { return lines * width * pixel_floats; }
};

// The pixels are the rows of `source`, which is computed here.
inline void fill_band(const Path& path, const BoundChain& source, const Sliding& sliding, const Band& band,
                      float* target) {
  auto clear = [](float* first, int64_t count) {
    if (count > 0) std::memset(first, 0, static_cast<size_t>(count) * sizeof(float));
  };
  const int64_t channels = sliding.channels(), line_floats = band.width * band.pixel_floats;
  const int64_t first = most(band.left, 0), end = least(band.left + band.width, sliding.width());
  const Rows plain = source.in_place();
  const bool is_dense = channels == band.pixel_floats;
  if (!is_dense) clear(target, band.floats());
  for (int64_t y = band.top; y < band.top + band.lines; y++, target += line_floats) {
    if (y < 0 || y >= sliding.height() || first >= end) {
      clear(target, line_floats);
      continue;
    }
    const int64_t row = (band.image * sliding.height() + y) * sliding.width();
    const int64_t before = (first - band.left) * band.pixel_floats, inside = (end - first) * band.pixel_floats;
    clear(target, before);
    if (plain.first && is_dense && plain.stride == channels) {
      std::memcpy(target + before, plain.first + (row + first) * channels, static_cast<size_t>(inside) * sizeof(float));
    } else {
      source.run(path, {row + first, row + end}, {0, channels}, target + before, band.pixel_floats);
    }
    clear(target + before + inside, line_floats - before - inside);
  }
}

}  // namespace modelport
