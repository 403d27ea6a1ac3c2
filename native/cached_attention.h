// What the operators over a KV cache share, whether it lies in one piece or in pages.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "attention.h"

namespace modelport {

// Cosines and sines, each [batch or 1, length, channels that are turned]. With no channels, nothing is.
class Rotary {
 public:
  Rotary(const Call& call, size_t index, int64_t batch, int64_t length, int64_t size)
      : cosines_(call.input(index)), sines_(call.input(index + 1)) {
    const Sizes& shape = cosines_.shape;
    require(shape.size() == 3 && shape == sines_.shape, "cosines and sines must have the same three axes");
    const bool fits = (shape[0] == 1 || shape[0] == batch) && shape[1] == length && shape[2] <= size;
    require(!shape[2] || (fits && shape[2] % 2 == 0), "the cosines do not fit the heads");
  }

  Angles at(int64_t sequence, int64_t row) const {
    const Sizes& shape = cosines_.shape;
    if (!shape[2]) return {};
    const int64_t place = ((shape[0] == 1 ? 0 : sequence) * shape[1] + row) * shape[2];
    return {cosines_.as<float>() + place, sines_.as<float>() + place, shape[2]};
  }

 private:
  const Tensor cosines_, sines_;
};

inline void write_row(const Path& path, Precision precision, const float* row, int64_t size, uint8_t* target) {
  if (precision != Precision::kFp32) return path.narrow_row(row, size, reinterpret_cast<uint16_t*>(target));
  std::memcpy(target, row, static_cast<size_t>(size) * 4);
}

// The keys that any of `heads` sees. A window and padding on the left hide the first, which are then not read either.
inline std::pair<int64_t, int64_t> seen_keys(const float* bias, int64_t head_stride, int64_t heads, int64_t keys) {
  const int64_t end = count_seen(bias, head_stride, heads, keys);
  int64_t start = bias ? end : 0;
  for (int64_t head = 0; bias && head < (head_stride ? heads : 1); head++) {
    const float* row = bias + head * head_stride;
    const int64_t first = std::find_if(row, row + end, [](float term) { return !(term <= kHidden); }) - row;
    start = least(start, first == end ? 0 : first);
  }
  return {start, end};
}

// What one query has found in each of `count` parts of the keys. They are `stride` apart.
struct Parts {
  const Softmax* found;
  const float* mixed;
  int64_t count, stride;
};

// A part whose scores are all minus infinity has nothing to add.
inline void join_parts(const Parts& parts, int64_t size, bool is_guarded, float* target) {
  float top = -INFINITY, sum = 0;
  for (int64_t part = 0; part < parts.count; part++) top = std::max(top, parts.found[part * parts.stride].top);
  std::fill_n(target, size, 0.0f);
  for (int64_t part = 0; part < parts.count; part++) {
    const Softmax& own = parts.found[part * parts.stride];
    if (own.top == -INFINITY) continue;
    const float share = std::exp(own.top - top), *values = parts.mixed + part * parts.stride * size;
    sum += share * own.sum;
    for (int64_t at = 0; at < size; at++) target[at] += share * values[at];
  }
  const float inverse = 1 / sum;
  for (int64_t at = 0; at < size; at++) target[at] = is_guarded && !(sum > 0) ? 0 : target[at] * inverse;
}

}  // namespace modelport
