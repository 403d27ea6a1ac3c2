// The GEMM microkernel: prepared rows times packed weights, a tile of registers at a time.
#pragma once

#include "lanes.h"
#include "matrices.h"

namespace modelport {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
// This many steps of a tile's weights stay in the first-level cache while all the rows pass.
constexpr int64_t kSlabSteps = kTilePanels == 1 ? 192 : 96;

// Some steps of some panels, and where their sums go.
struct Slab {
  const uint8_t *weights, *multipliers;
  int64_t steps, panel_steps, left_stride, sums_stride;
  bool is_first;  // Otherwise its sums are added to those before.
};

// The next slab is fetched from memory while this one is multiplied, a share by each tile. A prefetch cannot fault, but
// a pointer past the weights would be undefined, so this is a number.
struct Ahead {
  uintptr_t address, advance;
};

constexpr uintptr_t kBytesAhead = 1536;

INLINE void fetch_ahead(const void* line) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + kBytesAhead), 0, 3);
}

template <Precision P>
INLINE Words dot(Words sums, Words inputs, Words weights) {
  if constexpr (P == Precision::kFp32) return dot_fp32(sums, inputs, weights);
  if constexpr (P == Precision::kBf16) return dot_bf16(sums, inputs, weights);
  if constexpr (P == Precision::kInt16) return dot_int16(sums, inputs, weights);
  return dot_int8(sums, inputs, weights);
}

// On AVX2 a tile takes all sixteen registers. Left to itself GCC spills some, which costs a sixth of the speed.
#if defined(WITH_AVX2) && defined(__AVX2__)
INLINE void add_pair_sums(Words& first, Words& second, Words inputs, Words for_first, Words for_second) {
  Words spare;
  asm volatile("vpmaddubsw %4, %2, %3; vpmaddubsw %5, %2, %2; vpaddw %3, %0, %0; vpaddw %2, %1, %1"
               : "+x"(first), "+x"(second), "+x"(inputs), "=&x"(spare)
               : "x"(for_first), "x"(for_second));
}

INLINE void add_dots(Words& first, Words& second, Words inputs, Words for_first, Words for_second) {
  Words spare;
  asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
               : "+x"(first), "+x"(second), "+x"(inputs), "=&x"(spare)
               : "x"(for_first), "x"(for_second));
}

INLINE void add_widened(Words& sums, Words& narrow, Words factors) {
  asm volatile("vpmaddwd %2, %1, %1; vpaddd %0, %1, %1; vmovdqa %1, %0" : "+m"(sums), "+x"(narrow) : "x"(factors));
}
#else
INLINE void add_pair_sums(Words& first, Words& second, Words inputs, Words for_first, Words for_second) {
  first = Words(Halves(first) + pair_sums(inputs, for_first));
  second = Words(Halves(second) + pair_sums(inputs, for_second));
  pin(first);
  pin(second);
}

INLINE void add_widened(Words& sums, Words& narrow, Words factors) { sums = dot_int16(sums, narrow, factors); }
#endif

// One step of a tile. In blocks, the sums are the narrow ones, and start afresh with each block.
template <Precision P, int Rows, int Vectors, typename InputAt>
INLINE void take_step(Words (&sums)[Rows][Vectors], bool starts_block, InputAt input_at, const uint8_t* packed,
                      int64_t panel_bytes) {
  Words weights[Vectors];
  UNROLL for (int vector = 0; vector < Vectors; vector++) {
    weights[vector] =
        load<Words>(packed + vector / kPanelVectors * panel_bytes + vector % kPanelVectors * sizeof(Words));
    pin(weights[vector]);
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    Words inputs = Words{} + load<uint32_t>(input_at(row));
    pin(inputs);
#if defined(WITH_AVX2) && defined(__AVX2__) && !defined(WITH_VNNI)
    if constexpr (P == Precision::kInt16 && Vectors == 2) {
      add_dots(sums[row][0], sums[row][1], inputs, weights[0], weights[1]);
      continue;
    }
#endif
    UNROLL for (int vector = 0; vector < Vectors; vector++) {
      Words& sum = sums[row][vector];
      if constexpr (P != Precision::kInt8Blocks) {
        sum = dot<P>(sum, inputs, weights[vector]);
      } else if (starts_block) {
        sum = Words(pair_sums(inputs, weights[vector]));
      } else if (Vectors == 1) {
        sum = Words(Halves(sum) + pair_sums(inputs, weights[vector]));
      } else if (vector % 2 == 0) {
        const int next = (vector + 1) % Vectors;
        add_pair_sums(sum, sums[row][next], inputs, weights[vector], weights[next]);
      }
      pin(sum);
    }
  }
}

// kBlockSteps of a tile, after which `packed` and `multipliers` are those of the next block.
template <Precision P, int Rows, int Vectors, typename InputAt>
INLINE void take_block(Words (&sums)[Rows][Vectors], InputAt input_at, const uint8_t*& packed,
                       const uint8_t*& multipliers, int64_t panel_bytes, uintptr_t ahead) {
  constexpr int kPanels = (Vectors + kPanelVectors - 1) / kPanelVectors;
  UNROLL for (int panel = 0; panel < kPanels; panel++) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + static_cast<uintptr_t>(panel * panel_bytes)), 0, 2);
  }
  Words narrow[Rows][Vectors];
  UNROLL for (int step = 0; step < kBlockSteps; step++, packed += kLine) {
    if constexpr (Rows <= 2) {  // So few rows wait for memory.
      UNROLL for (int panel = 0; panel < kPanels; panel++) fetch_ahead(packed + panel * panel_bytes);
    }
    auto in_step = [&](int row) { return input_at(row, step); };
    take_step<P>(P == Precision::kInt8Blocks ? narrow : sums, step == 0, in_step, packed, panel_bytes);
  }
  if constexpr (P == Precision::kInt8Blocks) {
    UNROLL for (int vector = 0; vector < Vectors; vector++) {
      const int64_t panel = vector / kPanelVectors * (panel_bytes / kLine / kBlockSteps);
      const Words factors = Words(load_widened(multipliers + 2 * (panel * kPanel + vector % kPanelVectors * kLanes)));
      UNROLL for (int row = 0; row < Rows; row++) {
        if constexpr (Rows <= 2) {
          sums[row][vector] = dot_int16(sums[row][vector], narrow[row][vector], factors);
        } else {
          add_widened(sums[row][vector], narrow[row][vector], factors);
        }
      }
    }
    multipliers += 2 * kPanel;
  }
}

template <Precision P, int Rows, int Panels>
[[gnu::noinline]] void multiply_tile(const Slab& slab, const uint8_t* left, uint32_t* result, Ahead ahead) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t panel_bytes = slab.panel_steps * kLine, stride = slab.left_stride, sums_stride = slab.sums_stride;
  const uint8_t *packed = slab.weights, *multipliers = slab.multipliers;
  Words sums[Rows][kVectors];
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int vector = 0; vector < kVectors; vector++) {
      sums[row][vector] = slab.is_first ? Words{} : load<Words>(result + row * sums_stride + vector * kLanes);
    }
  }
  if constexpr (kHasMatrixUnit && P == Precision::kInt8 && Rows > 1) {
    auto pair_at = [&](int row, int64_t pair) { return left + row * stride + 8 * pair; };
    multiply_matrices(sums, pair_at, slab.steps / 2, packed, panel_bytes);
  } else {
    auto input_at = [&](int row, int step) { return left + row * stride + 4 * step; };
    for (const uint8_t* end = packed + slab.steps * kLine; packed < end; left += 4 * kBlockSteps) {
      take_block<P>(sums, input_at, packed, multipliers, panel_bytes, ahead.address);
      ahead.address += ahead.advance;
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int vector = 0; vector < kVectors; vector++) {
      store(result + row * sums_stride + vector * kLanes, sums[row][vector]);
    }
  }
}

using Tile = void (*)(const Slab&, const uint8_t*, uint32_t*, Ahead);

static_assert(kTileRows == 6);
template <Precision P, int Panels>
constexpr Tile kTiles[kTileRows] = {multiply_tile<P, 1, Panels>, multiply_tile<P, 2, Panels>,
                                    multiply_tile<P, 3, Panels>, multiply_tile<P, 4, Panels>,
                                    multiply_tile<P, 5, Panels>, multiply_tile<P, 6, Panels>};

// Takes the panels from `panel` on, as many at a time as it can.
template <Precision P, int Panels = kTilePanels>
void multiply_in(const Multiplication& job, int64_t panel = 0) {
  const int64_t tiles = divide_up(job.rows, kTileRows), slabs = divide_up(job.steps, kSlabSteps);
  const int64_t slab_steps = slabs == 1 ? job.steps : round_up(divide_up(job.steps, slabs), kBlockSteps);
  const int64_t height = job.rows / tiles, higher = job.rows % tiles;  // Evenly, since a thin tile is slow.
  const auto advance = static_cast<uintptr_t>(least(kLine, divide_up(kBlockSteps * kLine, tiles)));
  for (; panel + Panels <= job.panels; panel += Panels) {
    for (int64_t step = 0; step < job.steps; step += slab_steps) {
      const int64_t place = panel * job.panel_steps + step, steps = least(slab_steps, job.steps - step);
      const uint8_t* multipliers = job.multipliers ? job.multipliers + place / kBlockSteps * 2 * kPanel : nullptr;
      const Slab slab{job.weights + place * kLine,
                      multipliers,
                      steps,
                      job.panel_steps,
                      job.left_stride,
                      job.sums_stride,
                      step == 0};
      const int64_t next = step + steps < job.steps ? place + steps : (panel + Panels) * job.panel_steps;
      const bool leaps = job.next_weights && next == job.panels * job.panel_steps;
      const auto offset = static_cast<uintptr_t>(leaps ? job.next_weights : next * kLine);
      Ahead ahead{reinterpret_cast<uintptr_t>(job.weights) + offset, advance};
      for (int64_t row = 0, tile = 0; tile < tiles; tile++) {
        const int64_t rows = height + (tile < higher);
        uint32_t* sums = static_cast<uint32_t*>(job.sums) + row * job.sums_stride + panel * kPanel;
        kTiles<P, Panels>[rows - 1](slab, job.left + row* job.left_stride + 4 * step, sums, ahead);
        ahead.address += advance * static_cast<uintptr_t>(steps / kBlockSteps);
        row += rows;
      }
    }
  }
  if constexpr (Panels > 1) {
    if (panel < job.panels) multiply_in<P, Panels / 2>(job, panel);
  }
}

// One row has too few sums in a panel to hide their latency, and reads faster from several places at once. It uses each
// weight once, so those are not kept in registers.
template <Precision P, int Panels>
[[gnu::noinline]] void multiply_row(const Multiplication& job, int64_t first) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t panel_bytes = job.panel_steps * kLine;
  const uint8_t* weights = job.weights + first * panel_bytes;
  Words sums[kVectors] = {};
  for (int64_t step = 0; step < job.steps; step += kBlockSteps) {
    Words inputs[kBlockSteps];
    UNROLL for (int at = 0; at < kBlockSteps; at++) inputs[at] = Words{} + load<uint32_t>(job.left + 4 * (step + at));
    UNROLL for (int vector = 0; vector < kVectors; vector++) {
      const int64_t panel = vector / kPanelVectors, inner = vector % kPanelVectors * kLanes;
      const uint8_t* packed = weights + panel * panel_bytes + step * kLine + 4 * inner;
      if constexpr (P == Precision::kInt8Blocks) {
        Halves narrow{};
        UNROLL for (int at = 0; at < kBlockSteps; at++) narrow +=
            pair_sums(inputs[at], load<Words>(packed + at * kLine));
        const uint8_t* multipliers = job.multipliers + (first + panel) * (panel_bytes / 8) + 8 * step + 2 * inner;
        sums[vector] = dot_int16(sums[vector], Words(narrow), Words(load_widened(multipliers)));
      } else {
        UNROLL for (int at = 0; at < kBlockSteps; at++) {
          sums[vector] = dot<P>(sums[vector], inputs[at], load<Words>(packed + at * kLine));
        }
      }
      pin(sums[vector]);
    }
  }
  UNROLL for (int vector = 0; vector < kVectors; vector++) {
    store(static_cast<uint32_t*>(job.sums) + first * kPanel + vector * kLanes, sums[vector]);
  }
}

template <Precision P>
void multiply_as(const Multiplication& job) {
  constexpr int kPanels = kPanelVectors > 2 ? 2 : 4;
  int64_t panel = 0;
  for (; job.stays_in_cache && job.rows == 1 && panel + kPanels <= job.panels; panel += kPanels) {
    multiply_row<P, kPanels>(job, panel);
  }
  if (panel < job.panels) multiply_in<P, P == Precision::kBf16 && !kHasBf16 ? 1 : kTilePanels>(job, panel);
}

void multiply(const Multiplication& job) {
  switch (job.precision) {
    case Precision::kFp32:
      return multiply_as<Precision::kFp32>(job);
    case Precision::kBf16:
      return multiply_as<Precision::kBf16>(job);
    case Precision::kInt16:
      return multiply_as<Precision::kInt16>(job);
    case Precision::kInt8:
      return multiply_as<Precision::kInt8>(job);
    default:
      return multiply_as<Precision::kInt8Blocks>(job);
  }
}

}  // namespace
}  // namespace modelport
