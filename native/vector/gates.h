// From the sums of an LSTM's or a GRU's gates to its next state, while the sums are in the first-level cache.
#pragma once

#include "epilogue.h"

namespace modelport {
namespace {

// A sigmoid is a long chain of dependent instructions, and the state passes through several. So each is a loop of its
// own, whose turns overlap.
template <Cell Kind, bool IsInteger>
void apply_gates_as(const Gates job) {
  using Columns = Floats[kStrip / kLanes];
  const int64_t count = divide_up(job.columns, kLanes);
  auto read = [&](const float* row, int64_t at) { return load_some(row + at * kLanes, job.columns - at * kLanes); };
  auto write = [&](float* row, int64_t at, Floats x) { store_some(row + at * kLanes, job.columns - at * kLanes, x); };
  auto of_state = [&](int gate, int64_t at) { return scaled<IsInteger>(job.strips[gate], 0, at * kLanes, job.scale); };
  auto of_input = [&](int gate, int64_t at) { return read(job.inputs + gate * job.gate_stride, at); };
  constexpr int kOpened = Kind == Cell::kLstm ? 3 : Kind == Cell::kGruAfterReset ? 0 : 2;

  Columns opened[3], sums;
  for (int64_t at = 0; at < count; at++) {
    UNROLL for (int gate = 0; gate < kOpened; gate++) opened[gate][at] = of_input(gate, at) + of_state(gate, at);
  }
  for (int64_t at = 0; at < count; at++) {
    UNROLL for (int gate = 0; gate < kOpened; gate++) opened[gate][at] = sigmoid(opened[gate][at]);
  }
  if constexpr (Kind == Cell::kGruBeforeReset) {
    for (int64_t at = 0; at < count; at++) {
      write(job.memory, at, opened[0][at]);
      write(job.result, at, opened[1][at] * read(job.before, at));
    }
    return;
  }
  for (int64_t at = 0; at < count; at++) {
    const Floats recalled = of_state(kOpened, at);
    sums[at] = of_input(kOpened, at) + (Kind == Cell::kGru ? opened[1][at] * recalled : recalled);
  }
  for (int64_t at = 0; at < count; at++) sums[at] = hyperbolic_tangent(sums[at]);
  if constexpr (Kind == Cell::kLstm) {
    for (int64_t at = 0; at < count; at++) {
      sums[at] = opened[2][at] * read(job.memory, at) + opened[0][at] * sums[at];
      write(job.memory, at, sums[at]);
    }
    for (int64_t at = 0; at < count; at++) sums[at] = opened[1][at] * hyperbolic_tangent(sums[at]);
  }
  for (int64_t at = 0; at < count; at++) {
    if constexpr (Kind != Cell::kLstm) {
      const Floats kept = Kind == Cell::kGru ? opened[0][at] : read(job.memory, at);
      sums[at] = (1 - kept) * sums[at] + kept * read(job.before, at);
    }
    write(job.after, at, sums[at]);
    write(job.result, at, sums[at]);
  }
}

template <Cell Kind>
void apply_gates_with(const Gates& job) {
  is_float(job.precision) ? apply_gates_as<Kind, false>(job) : apply_gates_as<Kind, true>(job);
}

void apply_gates(const Gates& job) {
  if (job.cell == Cell::kLstm) return apply_gates_with<Cell::kLstm>(job);
  if (job.cell == Cell::kGru) return apply_gates_with<Cell::kGru>(job);
  if (job.cell == Cell::kGruBeforeReset) return apply_gates_with<Cell::kGruBeforeReset>(job);
  apply_gates_with<Cell::kGruAfterReset>(job);
}

}  // namespace
}  // namespace modelport
