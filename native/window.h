// A window that slides over images of [batch, height, width, channels], or sequences of [batch, width, channels].
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

// Each has a number for the height and one for the width. The pads are those before, and then those after.
struct Window {
  Sizes taps, strides, dilations, pads;

  explicit Window(const Attributes& attributes);
};

// A window's positions over one input, counted through the whole batch.
class Sliding {
 public:
  Sliding(const Window& window, const Tensor& input);

  int64_t positions() const { return batch_ * rows_ * columns_; }
  int64_t channels() const { return channels_; }
  Sizes result_shape(int64_t channels) const;

  // [taps, count] of the channels from `first`, with zeros outside the image. It is copied to `spare` unless it lies
  // in the input as it is.
  const float* patch(int64_t position, int64_t first, int64_t count, float* spare) const;
  // Lists the pixels inside the image and their taps, and returns how many there are.
  int64_t list_taps(int64_t position, const float** pixels, int64_t* numbers) const;

  // The positions again, in squares of kSquare by kSquare, for a window of 3 x 3 that moves by one.
  struct Square {
    int64_t first, stride, lines, columns;
  };
  int64_t squares() const { return batch_ * divide_up(rows_, kSquare) * divide_up(columns_, kSquare); }
  Square place_of(int64_t square) const;
  // The kPoints pixels that it reads, with null for those outside the image.
  void list_square(int64_t square, const float** pixels) const;

 private:
  struct Corner {
    const float* image;
    int64_t top, left;
  };
  Corner corner(int64_t position) const;

  const Window& window_;
  const float* data_;
  bool is_sequence_;
  int64_t batch_, height_, width_, channels_, rows_, columns_;
};

}  // namespace modelport
