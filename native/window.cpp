#include "window.h"

#include <cstring>

namespace modelport {
namespace {

constexpr int64_t kLargestWindow = 1 << 14;

int64_t count_positions(const Window& window, size_t axis, int64_t size) {
  const int64_t reach = window.dilations[axis] * (window.taps[axis] - 1) + 1;
  const int64_t padded = size + window.pads[axis] + window.pads[axis + 2];
  const int64_t count = (padded - reach) / window.strides[axis] + 1;
  require(window.may_overhang ? count >= 0 : padded >= reach, "the input is smaller than the window");
  return count;
}

}  // namespace

Window::Window(const Attributes& attributes, bool is_pooling)
    : taps(attributes.integers("taps", 2, 1, kLargestWindow)),
      strides(attributes.integers("strides", 2, 1, kLargestWindow)),
      dilations(attributes.integers("dilations", 2, 1, kLargestWindow)),
      pads(attributes.integers("pads", 4, 0)),
      may_overhang(is_pooling) {}

Sliding::Sliding(const Window& window, const Sizes& shape) : window_(window) {
  require(shape.size() == 3 || shape.size() == 4, "the input must have three or four axes");
  is_sequence_ = shape.size() == 3;
  batch_ = shape[0];
  height_ = is_sequence_ ? 1 : shape[1];
  width_ = shape[shape.size() - 2];
  channels_ = shape.back();
  require(height_ && width_ && channels_, "only the batch may be empty");
  rows_ = count_positions(window, 0, height_);
  columns_ = count_positions(window, 1, width_);
  require(!is_sequence_ || rows_ == 1, "a sequence has no height to slide along");
}

Sizes Sliding::result_shape(int64_t channels) const {
  return is_sequence_ ? Sizes{batch_, columns_, channels} : Sizes{batch_, rows_, columns_, channels};
}

const float* Sliding::patch(const float* data, int64_t position, int64_t first, int64_t count, float* spare) const {
  const int64_t line = position / columns_;
  const float* image = data + line / rows_ * height_ * width_ * channels_;
  const int64_t top = line % rows_ * window_.strides[0] - window_.pads[0];
  const int64_t left = position % columns_ * window_.strides[1] - window_.pads[1];
  const int64_t down = window_.taps[0], across = window_.taps[1];
  const bool is_run = count == channels_ && window_.dilations[1] == 1 && left >= 0 && left + across <= width_;
  const size_t bytes = static_cast<size_t>(count) * sizeof(float);
  for (int64_t row = 0; row < down; row++) {
    const int64_t y = top + row * window_.dilations[0];
    const bool is_inside = y >= 0 && y < height_;
    float* target = spare + row * across * count;
    if (is_inside && is_run) {
      const float* run = image + (y * width_ + left) * channels_;
      if (down == 1) return run;
      std::memcpy(target, run, bytes * static_cast<size_t>(across));
      continue;
    }
    for (int64_t column = 0; column < across; column++, target += count) {
      const int64_t x = left + column * window_.dilations[1];
      if (is_inside && x >= 0 && x < width_) {
        std::memcpy(target, image + (y * width_ + x) * channels_ + first, bytes);
      } else {
        std::memset(target, 0, bytes);
      }
    }
  }
  return spare;
}

}  // namespace modelport
