// A convolution's tiles. Each row of a tile is a patch that is read where it lies, and the sums go from the registers
// to the result.
#pragma once

#include "activations.h"
#include "tiles.h"

namespace modelport {
namespace {

constexpr int64_t kSmallWeights = 20 << 10;  // They stay in the first-level cache beside the rows.

// Each shape of tile takes time to compile, so where speed hardly counts there are fewer.
template <Precision P>
constexpr int kWidest = P == Precision::kBf16 && !kHasBf16 ? 1
                        : kIsPortable                      ? 2
                                                           : kTilePanels * kPanelVectors;

// From sums to results.
template <Precision P, int Rows, int Vectors>
INLINE void finish_tile(Words (&sums)[Rows][Vectors], const Convolving& job, int64_t first, int64_t column) {
  const Floats low = all(job.bounds.low), high = all(job.bounds.high);
  const int64_t* places = job.patches.places + first;
  const int64_t lanes = job.columns - column - (Vectors - 1) * kLanes;
  float* result = job.result + column;
  if constexpr (!is_float(P)) {
    const RowScale* rows = job.patches.scales + first;
    UNROLL for (int vector = 0; vector < Vectors; vector++) {
      const int64_t at = column + vector * kLanes;
      const Floats scale = load(job.strip.column_scales + at), bias = load(job.strip.bias + at);
      UNROLL for (int row = 0; row < Rows; row++) {
        Floats x = to_floats(sums[row][vector]) * rows[row].scale;
        if constexpr (is_int8(P)) x += rows[row].low * load(job.strip.totals + at);
        sums[row][vector] = Words(x * scale + bias);
        pin(sums[row][vector]);
      }
    }
  }
  auto store_all = [&](int64_t last_lanes, auto finish) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < Rows; row++) {
      float* target = result + places[row];
      UNROLL for (int vector = 0; vector < Vectors; vector++) {
        store_some(target + vector * kLanes, vector + 1 < Vectors ? kLanes : last_lanes,
                   finish(Floats(sums[row][vector])));
      }
    }
  };
  if (lanes >= kLanes && !job.clips) return store_all(kLanes, [](Floats x) { return x; });
  store_all(lanes, [=](Floats x) { return at_most(at_least(x, low), high); });
}

template <Precision P, int Rows, int Vectors>
[[gnu::noinline]] void convolve_tile(const Convolving& job, int64_t first, int64_t column, const Slab& slab,
                                     Ahead ahead) {
  const Patches& patches = job.patches;
  const int64_t panel_bytes = job.panel_steps * kLine;
  const uint8_t *rows[Rows], *packed = slab.weights, *multipliers = slab.multipliers;
  UNROLL for (int row = 0; row < Rows; row++) rows[row] = patches.starts[first + row];
  Words sums[Rows][Vectors];
  UNROLL for (int vector = 0; vector < Vectors; vector++) {
    const Words start = is_float(P) ? load<Words>(job.strip.bias + column + vector * kLanes) : Words{};
    UNROLL for (int row = 0; row < Rows; row++) sums[row][vector] = start;
  }
  constexpr int kRun = steps_in_run(P), kRuns = kBlockSteps / kRun;
  const int32_t *offsets = patches.offsets, *end = offsets + patches.runs;
  if constexpr (kHasMatrixUnit && P == Precision::kInt8) {
    auto pair_at = [&](int row, int64_t pair) { return rows[row] + offsets[pair]; };
    multiply_matrices(sums, pair_at, patches.runs, packed, panel_bytes);
    offsets = end;
  }
  for (; end - offsets >= kRuns; offsets += kRuns, ahead.address += ahead.advance) {
    auto input_at = [&](int row, int step) { return rows[row] + offsets[step / kRun] + 4 * (step % kRun); };
    take_block<P>(sums, input_at, packed, multipliers, panel_bytes, ahead.address);
  }
  if constexpr (P != Precision::kInt8Blocks) {
    for (; offsets < end; offsets++) {
      UNROLL for (int step = 0; step < kRun; step++, packed += kLine) {
        take_step<P>(sums, false, [&](int row) { return rows[row] + *offsets + 4 * step; }, packed, panel_bytes);
      }
    }
  }
  finish_tile<P>(sums, job, first, column);
}

// Takes the columns from `column` on, for some rows, in tiles as wide as are filled. A last tile that is nearly full
// takes some rows again, which is quicker than two thin ones.
template <Precision P, int Vectors = kWidest<P>>
INLINE void convolve_rows(const Convolving& job, int64_t first, int64_t end, int64_t column, bool is_small,
                          Ahead& ahead) {
  constexpr int kHalf = kTileRows / 2;
  const int64_t panel_bytes = job.panel_steps * kLine;
  for (; column + (Vectors - 1) * kLanes < job.columns; column += Vectors * kLanes) {
    const auto panel = static_cast<int64_t>(static_cast<uint64_t>(column) / kPanel), inner = column - panel * kPanel;
    Slab slab;
    slab.weights = job.weights + panel * panel_bytes + 4 * inner;
    slab.multipliers = P == Precision::kInt8Blocks ? job.multipliers + panel * panel_bytes / 8 + 2 * inner : nullptr;
    if (!is_small)
      ahead.address = reinterpret_cast<uintptr_t>(slab.weights) + static_cast<uintptr_t>(kTilePanels * panel_bytes);
    int64_t row = first;
    for (; end - row > kHalf && end >= kTileRows; row += kTileRows) {
      convolve_tile<P, kTileRows, Vectors>(job, least(row, end - kTileRows), column, slab, ahead);
      ahead.address += ahead.advance * static_cast<uintptr_t>(job.panel_steps) / kBlockSteps;
    }
    if constexpr (Vectors == kWidest<P> && !kIsPortable) {
      for (; end - row > 1 && end >= kHalf; row += kHalf) {
        convolve_tile<P, kHalf, Vectors>(job, least(row, end - kHalf), column, slab, ahead);
      }
    }
    for (; row < end; row++) convolve_tile<P, 1, Vectors>(job, row, column, slab, ahead);
  }
  if constexpr (Vectors > 1) convolve_rows<P, Vectors / 2>(job, first, end, column, is_small, ahead);
}

// With small weights each row is written whole, in the order of memory, and the next input is fetched meanwhile. Large
// ones pass by all the rows once, and it is their next panels that are fetched.
template <Precision P>
void convolve_in(const Convolving& job) {
  const int64_t rows = job.patches.rows, tiles = divide_up(rows, kTileRows);
  const int64_t lines = job.panel_steps * divide_up(job.columns, kTilePanels * kPanel);
  const bool is_small = lines * kTilePanels * kLine <= kSmallWeights;
  const int64_t share =
      is_small ? divide_up(job.patches.next_bytes * kBlockSteps, tiles * lines) : divide_up(kBlockSteps * kLine, tiles);
  Ahead ahead{reinterpret_cast<uintptr_t>(job.patches.next), static_cast<uintptr_t>(least(kLine, share))};
  const int64_t height = is_small ? kTileRows : rows;
  for (int64_t row = 0; row < rows; row += height) {
    convolve_rows<P>(job, row, least(rows, row + height), 0, is_small, ahead);
  }
}

void convolve(const Convolving& job) {
  switch (job.precision) {
    case Precision::kFp32:
      return convolve_in<Precision::kFp32>(job);
    case Precision::kBf16:
      return convolve_in<Precision::kBf16>(job);
    case Precision::kInt16:
      return convolve_in<Precision::kInt16>(job);
    case Precision::kInt8:
      return convolve_in<Precision::kInt8>(job);
    default:
      return convolve_in<Precision::kInt8Blocks>(job);
  }
}

}  // namespace
}  // namespace modelport
