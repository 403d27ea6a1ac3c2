// The operators Lstm and Gru. They are given the product of all the steps' inputs, as [steps, batch, directions x gates
// x hidden], and add that of the state at each step. The gates are in ONNX's order, each with a part of the weights.
#include <algorithm>

#include "operators.h"
#include "scratch.h"
#include "weights.h"

namespace modelport {
namespace {

enum Input : size_t { kInput, kLengths = 4, kHidden, kMemory };
enum class Direction { kForward, kReverse, kBoth };

// One pass over the state: which gates are multiplied, and what is done with them.
struct Phase {
  Cell cell;
  int64_t first_gate, gates;
};

struct Sequences {
  const Path& path;
  const Weights& weights;
  const std::vector<Phase>& phases;
  Direction direction;
  int64_t steps, batch, directions, gates, size;
  const float* inputs;
  const int64_t* lengths;
  // Each is [directions, batch, size]. A step reads one hidden state and writes the other.
  float *hidden[2], *memory, *reset;
  float* result;  // [steps, batch, directions, size]

  // Whichever ends sooner: each task runs some sequences to their ends, or all the threads share each step.
  void run(const Call& call) const {
    const int64_t tiles = divide_up(batch, path.tile_rows), longest = *std::max_element(lengths, lengths + batch);
    const auto rows = static_cast<double>(least(batch, path.tile_rows));
    const double panel_cost = static_cast<double>(gates) * ((rows + 1) * weights.cost() + 30 * rows);
    const Work in_step{
        directions * tiles, weights.panels, panel_cost, rows * static_cast<double>(100 + size), 0, 0, true};
    const Work apart{directions * tiles, 1, static_cast<double>(longest * weights.panels) * panel_cost};
    auto for_directions = [&](Range some, const auto& visit) {
      for (int64_t pass = some.first / tiles; pass * tiles < some.end; pass++) {
        const Range own{most(0, some.first - pass * tiles), least(tiles, some.end - pass * tiles)};
        visit(pass, own.in_items(path.tile_rows, batch));
      }
    };
    const double turns = static_cast<double>(longest) * static_cast<double>(phases.size());
    if (call.plan(apart).cost <= turns * call.plan(in_step).cost) {
      call.share(apart, [&](Range some, Range) {
        for_directions(some, [&](int64_t pass, Range own) {
          for (int64_t step = 0; step < longest; step++) {
            for (const Phase& phase : phases) take(step, phase, pass, own, {0, weights.panels});
          }
        });
      });
      return;
    }
    for (int64_t step = 0; step < longest; step++) {
      for (const Phase& phase : phases) {
        call.share(in_step, [&](Range some, Range panels) {
          for_directions(some, [&](int64_t pass, Range own) { take(step, phase, pass, own, panels); });
        });
      }
    }
  }

  void take(int64_t step, const Phase& phase, int64_t pass, Range rows, Range panels) const {
    const int64_t bytes = row_bytes(size, weights.precision), count = rows.size(), gate_sums = count * kStrip;
    Layout layout;
    const auto rounded = layout.add<uint8_t>(count * bytes);
    const auto work = layout.add<float>(round_up(size, kRowPadding));
    const auto scales = layout.add<RowScale>(count);
    const auto sums = layout.add<uint32_t>(phase.gates * gate_sums);
    uint8_t* own = layout.take(Use::kInner);
    const float* gain = weights.channels + 2 * size;
    const Preparation how{weights.precision, size, Norm::kNone, 0, nullptr, nullptr, gain, gain + size};
    const float* multiplied = phase.cell == Cell::kGruAfterReset ? reset : hidden[step % 2];
    for (int64_t row = 0; row < count; row++) {
      const float* state = multiplied + (pass * batch + rows.first + row) * size;
      scales.in(own)[row] = path.prepare(how, state, nullptr, work.in(own), rounded.in(own) + row * bytes);
    }
    // Every other step goes backwards, and so starts with the weights that are still in the cache.
    const int64_t strips = divide_up(panels.size(), kStrip / kPanel);
    for (int64_t number = 0; number < strips; number++) {
      const int64_t panel = panels.first + (step % 2 ? strips - 1 - number : number) * (kStrip / kPanel);
      const int64_t width = least(kStrip / kPanel, panels.end - panel);
      Gates job{phase.cell, weights.precision, {}, {}, nullptr, size, nullptr, nullptr, nullptr, nullptr, 0};
      for (int64_t gate = 0; gate < phase.gates; gate++) {
        const int64_t at = (pass * gates + phase.first_gate + gate) * weights.panels + panel;
        fetch_inputs(step, pass, rows.first, phase.first_gate + gate, {panel, panel + width});
        uint32_t* target = sums.in(own) + gate * gate_sums;
        path.multiply({weights.precision, rounded.in(own), count, bytes, weights.at(at), weights.multipliers_at(at),
                       width, weights.steps, weights.steps, target, kStrip, 0, true});
        job.strips[gate] = weights.strip(target, at);
      }
      job.columns = least(width * kPanel, size - panel * kPanel);
      for (int64_t row = 0; row < count; row++) {
        job.scale = scales.in(own)[row];
        apply_gates(job, step, pass, rows.first + row, panel * kPanel, phase.first_gate);
        for (Strip& strip : job.strips)
          strip.sums = strip.sums ? static_cast<const uint32_t*>(strip.sums) + kStrip : nullptr;
      }
    }
  }

  int64_t place_of(int64_t step, int64_t pass, int64_t row) const {
    const int64_t time = pass || direction == Direction::kReverse ? lengths[row] - 1 - step : step;
    return (time * batch + row) * directions + pass;
  }

  // They come from memory while the state is multiplied.
  void fetch_inputs(int64_t step, int64_t pass, int64_t row, int64_t gate, Range panels) const {
    if (step >= lengths[row]) return;
    const float* first = inputs + (place_of(step, pass, row) * gates + gate) * size;
    for (int64_t panel = panels.first; panel < panels.end; panel++) __builtin_prefetch(first + panel * kPanel);
  }

  void apply_gates(Gates& job, int64_t step, int64_t pass, int64_t row, int64_t column, int64_t gate) const {
    const int64_t state = (pass * batch + row) * size + column;
    job.before = hidden[step % 2] + state;
    job.after = hidden[1 - step % 2] + state;
    if (step >= lengths[row]) {
      std::copy_n(job.before, job.columns, job.after);
      return;
    }
    const int64_t place = place_of(step, pass, row);
    job.inputs = inputs + (place * gates + gate) * size + column;
    job.memory = memory + state;
    job.result = job.cell == Cell::kGruBeforeReset ? reset + state : result + place * size + column;
    path.apply_gates(job);
  }
};

class Recurrent : public Kernel {
 public:
  Recurrent(const Attributes& attributes, Precision precision, std::vector<Phase> phases)
      : precision_(precision),
        phases_(std::move(phases)),
        direction_(static_cast<Direction>(attributes.integer("direction", 0, static_cast<int64_t>(Direction::kBoth)))),
        size_(attributes.integer("outputs", 1, 1 << 16)) {}

  void run(const Call& call) const override {
    const bool is_lstm = phases_[0].cell == Cell::kLstm;
    const int64_t directions = direction_ == Direction::kBoth ? 2 : 1, gates = is_lstm ? 4 : 3;
    const Tensor input = call.input(kInput);
    require(input.shape.size() == 3 && input.shape[2] == directions * gates * size_,
            "the input does not have the shape [steps, batch, gates]");
    const Weights weights = read_weights(call, precision_, {directions * gates, 1, size_, size_}, kMemory + is_lstm);
    const int64_t steps = input.shape[0], batch = input.shape[1];
    const Sizes state_shape{directions, batch, size_};
    float *result = call.output(0, {steps, batch, directions, size_}), *last = call.output(1, state_shape);
    const Sizes lengths = read_lengths(call.input(kLengths, Element::kInt64), steps, batch);
    const int64_t floats = directions * batch * size_;
    auto* spare = reinterpret_cast<float*>(scratch(Use::kOuter, 3 * 4 * floats));
    float* memory = is_lstm ? call.output(2, state_shape) : spare + floats;
    if (!batch) return;

    // The last step is to write the output.
    const bool is_odd = *std::max_element(lengths.begin(), lengths.end()) % 2;
    float *first = is_odd ? spare : last, *second = is_odd ? last : spare;
    read_state(call.input(kHidden), state_shape, first);
    if (is_lstm) read_state(call.input(kMemory), state_shape, memory);
    Sequences{path_, weights, phases_,           direction_,     steps,           batch,  directions,
              gates, size_,   input.as<float>(), lengths.data(), {first, second}, memory, spare + 2 * floats,
              result}
        .run(call);
    for (int64_t row = 0; row < batch; row++) {
      const int64_t length = lengths[static_cast<size_t>(row)], width = directions * size_;
      for (int64_t step = length; step < steps; step++) std::fill_n(result + (step * batch + row) * width, width, 0.0f);
      for (int64_t pass = 0; !length && pass < directions; pass++) {  // As in ONNX Runtime.
        for (float* state : {last, memory}) std::fill_n(state + (pass * batch + row) * size_, size_, 0.0f);
      }
    }
  }

 private:
  // A scalar stands for all the steps.
  static Sizes read_lengths(const Tensor& given, int64_t steps, int64_t batch) {
    if (given.shape.empty()) return Sizes(static_cast<size_t>(batch), steps);
    require(given.shape == Sizes{batch}, "there must be a length for each sequence");
    const Sizes lengths(given.as<int64_t>(), given.as<int64_t>() + batch);
    for (int64_t length : lengths) require(length >= 0 && length <= steps, "a length is out of range");
    return lengths;
  }

  // A scalar fills it.
  static void read_state(const Tensor& given, const Sizes& shape, float* target) {
    require(given.shape.empty() || given.shape == shape, "a state does not have the shape [directions, batch, hidden]");
    if (given.shape.empty()) {
      std::fill_n(target, checked_size(shape), *given.as<float>());
    } else if (target != given.data) {
      std::copy_n(given.as<float>(), given.size, target);
    }
  }

  const Path& path_ = choose_path();
  const Precision precision_;
  const std::vector<Phase> phases_;
  const Direction direction_;
  const int64_t size_;
};

}  // namespace

Kernel* make_lstm(const Attributes& attributes, Precision precision) {
  return new Recurrent(attributes, precision, {{Cell::kLstm, 0, 4}});
}

Kernel* make_gru(const Attributes& attributes, Precision precision) {
  if (attributes.integer("linear_before_reset", 0, 1))
    return new Recurrent(attributes, precision, {{Cell::kGru, 0, 3}});
  return new Recurrent(attributes, precision, {{Cell::kGruBeforeReset, 0, 2}, {Cell::kGruAfterReset, 2, 1}});
}

}  // namespace modelport
