// The positions of an image in tiles, and the band of pixels that each of those reads.
#pragma once

#include <utility>

#include "window.h"

namespace modelport {

constexpr int64_t kSmallestTile = 6, kLargestTile = 384;  // In positions.

class Tiling {
 public:
  struct Tile {
    int64_t top, left, lines, width;
  };

  Tiling(const Window& window, const Sliding& sliding, int64_t positions)
      : window_(&window), image_lines_(sliding.rows()), image_width_(sliding.columns()) {
    const int64_t widest = most(most(kSmallestTile, positions / 3), positions / image_lines_);
    width = divide_up(image_width_, divide_up(image_width_, widest));
    lines = divide_up(image_lines_, divide_up(image_lines_, divide_up(positions, width)));
  }

  // The pixels that so many positions read along an axis.
  int64_t reach(size_t axis, int64_t positions) const {
    return (positions - 1) * window_->strides[axis] + (window_->taps[axis] - 1) * window_->dilations[axis] + 1;
  }
  double pixels() const { return static_cast<double>(reach(0, lines)) * static_cast<double>(reach(1, width)); }
  double pixels_for_each() const { return pixels() / static_cast<double>(lines * width); }

  // An image's positions are counted one tile after another. Gives this one's tile, and its number in that.
  std::pair<Tile, int64_t> find(int64_t position) const {
    const int64_t top = position / (lines * image_width_) * lines, own_lines = least(lines, image_lines_ - top);
    const int64_t rest = position - top * image_width_, left = rest / (own_lines * width) * width;
    return {{top, left, own_lines, least(width, image_width_ - left)}, rest - left * own_lines};
  }

  int64_t lines, width;

 private:
  const Window* window_;
  int64_t image_lines_, image_width_;
};

}  // namespace modelport
