#include "layer.h"

#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kBlockTiles =
    11;  // A block of rows stays in the second-level cache while the weights stream past it.

// Rows that are ready to be multiplied, and the row of the result that each of them makes.
struct Prepared {
  uint8_t* numbers;
  RowScale* scales;
  int64_t* places;
};

class LayerWork {
 public:
  LayerWork(const Path& path, const Layer& layer)
      : path_(path),
        layer_(layer),
        weights_(layer.weights),
        row_bytes_(row_bytes(layer.preparation.inputs, weights_.precision)),
        tiles_(divide_up(layer.rows, path.tile_rows)) {}

  // The rows of the grid are the tiles of one group after another.
  void run(const Call& call) const {
    const auto rows = static_cast<double>(least(layer_.rows, path_.tile_rows));
    const double panel_cost = static_cast<double>(path_.tile_panels * (1 + layer_.is_gated)) * weights_.cost();
    const double row_cost = static_cast<double>(100 + layer_.preparation.inputs);
    const Work work{layer_.groups * tiles_, divide_up(weights_.panels, path_.tile_panels), rows * panel_cost,
                    rows * row_cost, 4 * panel_cost};
    // With few rows, it pays to prepare them once, so that each thread reads only its share of the weights.
    const Work preparing{layer_.rows, 1, row_cost};
    Work multiplying = work;
    multiplying.row_cost /= 8;
    const bool is_small = layer_.groups == 1 && prepared_bytes(layer_.rows) <= kMostShared;
    uint8_t* shared = nullptr;
    if (is_small && call.plan(preparing).cost + call.plan(multiplying).cost < call.plan(work).cost) {
      shared = scratch(Use::kOuter, prepared_bytes(layer_.rows));
      call.share(preparing, [&](Range some, Range) {
        prepare(0, some, true, lay_out(shared, layer_.rows, some.first), scratch(Use::kInner, task_bytes(0)));
      });
    }
    call.share(shared ? multiplying : work, [&](Range tiles, Range columns) {
      for (int64_t group = tiles.first / tiles_; group * tiles_ < tiles.end; group++) {
        const Range own{most(0, tiles.first - group * tiles_), least(tiles_, tiles.end - group * tiles_)};
        const int64_t size = divide_up(own.size(), divide_up(own.size(), kBlockTiles));
        for (int64_t first = own.first; first < own.end; first += size) {
          run_block(group, Range{first, least(own.end, first + size)}.in_items(path_.tile_rows, layer_.rows),
                    columns.in_items(path_.tile_panels, weights_.panels), shared);
        }
      }
    });
  }

 private:
  // A task's memory first holds two rows of floats, and later two strips of sums.
  int64_t floats_bytes() const { return round_up(layer_.preparation.inputs, kRowPadding) * 4; }
  int64_t task_bytes(int64_t rows) const { return 2 * most(floats_bytes(), rows * kStrip * 4); }
  int64_t prepared_bytes(int64_t rows) const { return rows * (row_bytes_ + 16); }

  // Of so many `rows`, those from `first` on.
  Prepared lay_out(uint8_t* memory, int64_t rows, int64_t first) const {
    auto* places = reinterpret_cast<int64_t*>(memory + rows * row_bytes_);
    return {memory + first * row_bytes_, reinterpret_cast<RowScale*>(places + rows) + first, places + first};
  }

  void run_block(int64_t group, Range rows, Range panels, uint8_t* shared) const {
    const int64_t count = rows.size();
    uint8_t* memory = scratch(Use::kInner, task_bytes(count) + prepared_bytes(shared ? 0 : count));
    const Prepared block =
        shared ? lay_out(shared, layer_.rows, rows.first) : lay_out(memory + task_bytes(count), count, 0);
    if (!shared) prepare(group, rows, panels.first == 0, block, memory);
    for (int64_t panel = panels.first; panel < panels.end; panel += kStrip / kPanel) {
      multiply(block, count, group, {panel, least(panels.end, panel + kStrip / kPanel)},
               reinterpret_cast<uint32_t*>(memory));
    }
  }

  void prepare(int64_t group, Range rows, bool gives_norm, const Prepared& target, uint8_t* memory) const {
    auto *work = reinterpret_cast<float*>(memory), *spare = reinterpret_cast<float*>(memory + floats_bytes());
    const int64_t inputs = layer_.preparation.inputs;
    const int64_t channels = layer_.sliding ? layer_.sliding->channels() / layer_.groups : 0;
    for (int64_t row = 0; row < rows.size(); row++) {
      const int64_t place = layer_.live ? layer_.live[rows.first + row] : rows.first + row;
      const float* source = layer_.sliding
                                ? layer_.sliding->patch(layer_.input, place, group * channels, channels, spare)
                                : layer_.input + place * inputs;
      float* normed = layer_.normed && gives_norm ? layer_.normed + place * inputs : nullptr;
      target.scales[row] = path_.prepare(layer_.preparation, source, normed, work, target.numbers + row * row_bytes_);
      target.places[row] = place;
    }
  }

  void multiply(const Prepared& block, int64_t rows, int64_t group, Range panels, uint32_t* sums) const {
    const int64_t column = group * layer_.outputs + panels.first * kPanel;
    const Destination destination{layer_.result + column,
                                  layer_.residual ? layer_.residual + column : nullptr,
                                  block.places,
                                  rows,
                                  panels.in_items(kPanel, layer_.outputs).size(),
                                  layer_.groups * layer_.outputs,
                                  layer_.residual_rows};
    // Rows lie too far apart for the CPU to foresee them, and the epilogue would wait for each.
    for (int64_t row = 0; row < rows; row++) {
      const int64_t place = block.places[row];
      for (int64_t at = 0; at < destination.columns; at += kPanel) {
        __builtin_prefetch(destination.result + place * destination.stride + at, 1, 2);
        if (layer_.residual && place < layer_.residual_rows) {
          __builtin_prefetch(destination.residual + place * destination.stride + at, 0, 2);
        }
      }
    }
    const Strip strip = sum(block, rows, group * weights_.panels + panels.first, panels.size(), sums);
    if (layer_.is_gated) {
      const Strip gated = sum(block, rows, weights_.panels + panels.first, panels.size(), sums + rows * kStrip);
      path_.apply_epilogue(layer_.epilogue, strip, &gated, block.scales, destination);
    } else {
      path_.apply_epilogue(layer_.epilogue, strip, nullptr, block.scales, destination);
    }
  }

  // `panel` counts through all the parts.
  Strip sum(const Prepared& block, int64_t rows, int64_t panel, int64_t panels, uint32_t* sums) const {
    const Strip strip = weights_.strip(sums, panel);
    for (int64_t at = 0; at < panels * kPanel; at += kPanel) {  // They come from memory too, while the sums are made.
      for (const float* kind : {strip.column_scales, strip.totals, strip.bias}) __builtin_prefetch(kind + at);
    }
    (has_groups(weights_.precision) ? path_.multiply_groups : path_.multiply)(
        {weights_.precision, block.numbers, rows, row_bytes_, weights_.at(panel), weights_.multipliers_at(panel),
         panels, weights_.steps, weights_.steps, sums, kStrip});
    return strip;
  }

  const Path& path_;
  const Layer& layer_;
  const Weights& weights_;
  const int64_t row_bytes_, tiles_;
};

}  // namespace

void run_layer(const Call& call, const Path& path, const Layer& layer) {
  if (layer.rows) LayerWork(path, layer).run(call);
}

}  // namespace modelport
