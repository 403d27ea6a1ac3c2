// ARM's i8mm, which multiplies two rows of eight bytes by two such columns at once. The weights are packed as for every
// path, so two steps of them are zipped into columns of eight as they are read.
#pragma once

#include "lanes.h"

namespace modelport {
namespace {

#if defined(WITH_I8MM)
constexpr bool kHasMatrixUnit = true;

// `pair_at(row, number)` is where a row has the eight bytes for that pair of steps. A tile is one panel wide at most.
template <int Rows, int Vectors, typename PairAt>
INLINE void multiply_matrices(Words (&sums)[Rows][Vectors], PairAt pair_at, int64_t pairs, const uint8_t* packed,
                              int64_t) {
  constexpr int kTwins = (Rows + 1) / 2;
  int32x4_t squares[kTwins][2 * Vectors] = {};
  for (int64_t pair = 0; pair < pairs; pair++, packed += 2 * kLine) {
    int8x16_t twins[kTwins];
    UNROLL for (int twin = 0; twin < kTwins; twin++) {
      const int second = 2 * twin + 1 < Rows ? 2 * twin + 1 : 2 * twin;
      twins[twin] = vcombine_s8(load<int8x8_t>(pair_at(2 * twin, pair)), load<int8x8_t>(pair_at(second, pair)));
    }
    UNROLL for (int vector = 0; vector < Vectors; vector++) {
      const auto early = load<int32x4_t>(packed + 16 * vector), late = load<int32x4_t>(packed + kLine + 16 * vector);
      const auto low = int8x16_t(vzip1q_s32(early, late)), high = int8x16_t(vzip2q_s32(early, late));
      UNROLL for (int twin = 0; twin < kTwins; twin++) {
        squares[twin][2 * vector] = vmmlaq_s32(squares[twin][2 * vector], twins[twin], low);
        squares[twin][2 * vector + 1] = vmmlaq_s32(squares[twin][2 * vector + 1], twins[twin], high);
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int vector = 0; vector < Vectors; vector++) {
      const auto low = int64x2_t(squares[row / 2][2 * vector]), high = int64x2_t(squares[row / 2][2 * vector + 1]);
      sums[row][vector] += Words(row % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
    }
  }
}
#else
constexpr bool kHasMatrixUnit = false;

template <typename... Operands>
void multiply_matrices(const Operands&...) {}
#endif

}  // namespace
}  // namespace modelport
