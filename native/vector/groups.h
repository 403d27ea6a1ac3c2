// Rows in int16 times weights of 8 or 4 bits, with a multiplier for each group. A value times its multiplier is a
// weight in int16, so the sums are the same integers however they are reached.
#pragma once

#include "tiles.h"

namespace modelport {
namespace {

constexpr int64_t kGroupSteps = kGroupInputs / 2;

// Sixteen bits hold the values of several steps, the first in the lowest bits.
template <int Bits>
INLINE SignedHalves field_of(Halves packed, int number) {
  return SignedHalves(packed << (16 - Bits * (number + 1))) >> (16 - Bits);
}

INLINE Words load_multipliers(const uint8_t* source) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
#if defined(WITH_AVX2)
  return Words(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, __builtin_bit_cast(int64_t, load<Narrow>(source)))));
#else
  return Words(__builtin_convertvector(load<Narrow>(source), Ints));
#endif
}

// One row reads each weight once, in the order of memory, which is then the limit.
template <int Bits>
void multiply_one_row(const Multiplication& job) {
  constexpr int kFields = 16 / Bits, kLines = kGroupSteps / kFields;
  const uint8_t *packed = job.weights, *multipliers = job.multipliers;
  for (int64_t panel = 0; panel < job.panels; panel++) {
    Words sums[kPanelVectors] = {};
    for (const uint8_t *left = job.left, *end = left + 4 * job.steps; left < end; multipliers += kPanel) {
      Words chains[2][kPanelVectors] = {};
      UNROLL for (int line = 0; line < kLines; line++, packed += kLine) {
        fetch_ahead(packed);
        UNROLL for (int field = 0; field < kFields; field++, left += 4) {
          const Words inputs = Words{} + load<uint32_t>(left);
          UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
            const SignedHalves values = field_of<Bits>(load<Halves>(packed + vector * sizeof(Words)), field);
            Words& chain = chains[field % 2][vector];
            chain = dot_int16(chain, inputs, Words(values));
            pin(chain);
          }
        }
      }
      UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
        sums[vector] += (chains[0][vector] + chains[1][vector]) * load_multipliers(multipliers + vector * kLanes);
      }
    }
    UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
      store(static_cast<uint32_t*>(job.sums) + panel * kPanel + vector * kLanes, sums[vector]);
    }
  }
}

template <int Bits>
void unpack_groups(const uint8_t* packed, const uint8_t* multipliers, int64_t steps, uint8_t* target) {
  constexpr int kFields = 16 / Bits, kLines = kGroupSteps / kFields;
  for (int64_t step = 0; step < steps; step += kGroupSteps, multipliers += kPanel) {
    Halves factors[kPanelVectors];
    UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
      const Words wide = load_multipliers(multipliers + vector * kLanes);
      factors[vector] = Halves((wide & 0xffffu) | (wide << 16));
    }
    for (int line = 0; line < kLines; line++, packed += kLine) {
      fetch_ahead(packed);
      UNROLL for (int field = 0; field < kFields; field++, target += kLine) {
        UNROLL for (int vector = 0; vector < kPanelVectors; vector++) {
          const SignedHalves values = field_of<Bits>(load<Halves>(packed + vector * sizeof(Words)), field);
          store(target + vector * sizeof(Words), Halves(values) * factors[vector]);
        }
      }
    }
  }
}

// Several rows share the work of unpacking a slab into the first-level cache.
template <int Bits, int Panels = kTilePanels>
void multiply_unpacked(const Multiplication& job, int64_t panel = 0) {
  alignas(kLine) uint8_t unpacked[Panels * kSlabSteps * kLine];
  const int64_t tiles = divide_up(job.rows, kTileRows), slabs = divide_up(job.steps, kSlabSteps);
  const int64_t slab_steps = round_up(divide_up(job.steps, slabs), kGroupSteps);
  for (; panel + Panels <= job.panels; panel += Panels) {
    for (int64_t step = 0; step < job.steps; step += slab_steps) {
      const int64_t steps = least(slab_steps, job.steps - step), place = panel * job.steps + step;
      for (int64_t each = 0; each < Panels; each++) {
        const int64_t at = place + each * job.steps;
        unpack_groups<Bits>(job.weights + at * kLine * Bits / 16, job.multipliers + at / kGroupSteps * kPanel, steps,
                            unpacked + each * steps * kLine);
      }
      const Slab slab{unpacked, nullptr, steps, steps, job.left_stride, job.sums_stride, step == 0};
      const auto advance = static_cast<uintptr_t>(divide_up(kBlockSteps * kLine * Bits / 16, tiles));
      Ahead ahead{reinterpret_cast<uintptr_t>(job.weights + (place + steps) * kLine * Bits / 16), advance};
      for (int64_t row = 0, tile = 0; tile < tiles; tile++) {
        const int64_t rows = divide_up(job.rows - row, tiles - tile);
        uint32_t* sums = static_cast<uint32_t*>(job.sums) + row * job.sums_stride + panel * kPanel;
        const Tile multiply_rows = kTiles<Precision::kInt16, Panels>[rows - 1];
        multiply_rows(slab, job.left + row * job.left_stride + 4 * step, sums, ahead);
        ahead.address += advance * static_cast<uintptr_t>(steps / kBlockSteps);
        row += rows;
      }
    }
  }
  if constexpr (Panels > 1) {
    if (panel < job.panels) multiply_unpacked<Bits, Panels / 2>(job, panel);
  }
}

void multiply_groups(const Multiplication& job) {
  if (job.precision == Precision::kInt8Groups) {
    return job.rows == 1 ? multiply_one_row<8>(job) : multiply_unpacked<8>(job);
  }
  job.rows == 1 ? multiply_one_row<4>(job) : multiply_unpacked<4>(job);
}

}  // namespace
}  // namespace modelport
