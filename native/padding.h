// The positions of a batch that lie after the end of their sequence, and so need not be computed.
#pragma once

#include "call.h"

namespace modelport {

// For each of `batch` sequences of `length`, the positions up to the last that the mask keeps. A sequence of which it
// keeps nothing counts whole, and so do all if the mask is a scalar.
inline Sizes live_lengths(const Tensor& mask, int64_t batch, int64_t length) {
  Sizes lengths(static_cast<size_t>(batch), length);
  if (mask.shape.empty()) return lengths;
  require(mask.shape == Sizes{batch, length}, "the mask does not have the shape [batch, length] of the input");
  const int64_t* kept = mask.as<int64_t>();
  for (int64_t& live : lengths) {
    while (live && !kept[live - 1]) live--;
    if (!live) live = length;
    kept += length;
  }
  return lengths;
}

}  // namespace modelport
