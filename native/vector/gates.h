// From the sums of an LSTM's or a GRU's gates to its next state, in one pass.
#pragma once

#include "epilogue.h"

namespace modelport {
namespace {

template <Cell Kind, bool IsInteger>
void apply_gates_as(const Gates job) {
  for (int64_t at = 0; at < job.columns; at += kLanes) {
    const int64_t left = job.columns - at;
    auto of_state = [&](int gate) { return scaled<IsInteger>(job.strips[gate], 0, at, job.scale); };
    auto of_input = [&](int gate) { return load_some(job.inputs + gate * job.gate_stride + at, left); };
    auto opened = [&](int gate) { return sigmoid(of_input(gate) + of_state(gate)); };
    Floats hidden;
    if constexpr (Kind == Cell::kLstm) {
      const Floats added = opened(0) * hyperbolic_tangent(of_input(3) + of_state(3));
      const Floats memory = opened(2) * load_some(job.memory + at, left) + added;
      store_some(job.memory + at, left, memory);
      hidden = opened(1) * hyperbolic_tangent(memory);
    } else if constexpr (Kind == Cell::kGruBeforeReset) {
      store_some(job.memory + at, left, opened(0));
      store_some(job.result + at, left, opened(1) * load_some(job.before + at, left));
      continue;
    } else {
      const Floats kept = Kind == Cell::kGru ? opened(0) : load_some(job.memory + at, left);
      const Floats sum = Kind == Cell::kGru ? of_input(2) + opened(1) * of_state(2) : of_input(0) + of_state(0);
      hidden = (1 - kept) * hyperbolic_tangent(sum) + kept * load_some(job.before + at, left);
    }
    store_some(job.after + at, left, hidden);
    store_some(job.result + at, left, hidden);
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
