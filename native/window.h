// A window that slides over images of [batch, height, width, channels], or sequences of [batch, width, channels].
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

// Each has a number for the height and one for the width. The pads are those before, and then those after.
struct Window {
  Sizes taps, strides, dilations, pads;

  // As in ONNX Runtime, a pooling's window may overhang an input that is too small, by less than a stride.
  bool may_overhang;

  explicit Window(const Attributes& attributes, bool is_pooling = false);
};

// A window's positions over one input, counted through the whole batch.
class Sliding {
 public:
  Sliding(const Window& window, const Sizes& shape);

  int64_t positions() const { return batch_ * rows_ * columns_; }
  int64_t batch() const { return batch_; }
  int64_t height() const { return height_; }
  int64_t width() const { return width_; }
  int64_t rows() const { return rows_; }  // Of the positions in one image.
  int64_t columns() const { return columns_; }
  int64_t channels() const { return channels_; }
  Sizes result_shape(int64_t channels) const;

  // [taps, count] of the channels from `first`, with zeros outside the image. It is copied to `spare` unless it lies
  // in the input as it is.
  const float* patch(const float* data, int64_t position, int64_t first, int64_t count, float* spare) const;

 private:
  const Window& window_;
  bool is_sequence_;
  int64_t batch_, height_, width_, channels_, rows_, columns_;
};

}  // namespace modelport
