#include "window.h"

#include <cstring>

namespace modelport {
namespace {

constexpr int64_t kLargestWindow = 1 << 14;

int64_t count_positions(const Window& window, size_t axis, int64_t size) {
  const int64_t reach = window.dilations[axis] * (window.taps[axis] - 1) + 1;
  const int64_t padded = size + window.pads[axis] + window.pads[axis + 2];
  require(padded >= reach, "the input is smaller than the window");
  return (padded - reach) / window.strides[axis] + 1;
}

}  // namespace

Window::Window(const Attributes& attributes)
    : taps(attributes.integers("taps", 2, 1, kLargestWindow)),
      strides(attributes.integers("strides", 2, 1, kLargestWindow)),
      dilations(attributes.integers("dilations", 2, 1, kLargestWindow)),
      pads(attributes.integers("pads", 4, 0)) {}

Sliding::Sliding(const Window& window, const Tensor& input) : window_(window), data_(input.as<float>()) {
  const Sizes& shape = input.shape;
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

Sliding::Corner Sliding::corner(int64_t position) const {
  const int64_t line = position / columns_, image = line / rows_;
  return {data_ + image * height_ * width_ * channels_, (line % rows_) * window_.strides[0] - window_.pads[0],
          (position % columns_) * window_.strides[1] - window_.pads[1]};
}

const float* Sliding::patch(int64_t position, int64_t first, int64_t count, float* spare) const {
  const auto [image, top, left] = corner(position);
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

Sliding::Square Sliding::place_of(int64_t square) const {
  const int64_t across = divide_up(columns_, kSquare), down = divide_up(rows_, kSquare);
  const int64_t image = square / (across * down), top = square / across % down * kSquare,
                left = square % across * kSquare;
  return {(image * rows_ + top) * columns_ + left, columns_, least(kSquare, rows_ - top),
          least(kSquare, columns_ - left)};
}

void Sliding::list_square(int64_t square, const float** pixels) const {
  const auto [image, top, left] = corner(place_of(square).first);
  for (int64_t y = top; y < top + kSquare + 2; y++) {
    for (int64_t x = left; x < left + kSquare + 2; x++) {
      const bool is_inside = y >= 0 && y < height_ && x >= 0 && x < width_;
      *pixels++ = is_inside ? image + (y * width_ + x) * channels_ : nullptr;
    }
  }
}

int64_t Sliding::list_taps(int64_t position, const float** pixels, int64_t* numbers) const {
  const auto [image, top, left] = corner(position);
  int64_t count = 0;
  for (int64_t row = 0; row < window_.taps[0]; row++) {
    const int64_t y = top + row * window_.dilations[0];
    if (y < 0 || y >= height_) continue;
    for (int64_t column = 0; column < window_.taps[1]; column++) {
      const int64_t x = left + column * window_.dilations[1];
      if (x < 0 || x >= width_) continue;
      pixels[count] = image + (y * width_ + x) * channels_;
      numbers[count++] = row * window_.taps[1] + column;
    }
  }
  return count;
}

}  // namespace modelport
