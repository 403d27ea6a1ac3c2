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
    call.share(work, [&](Range tiles, Range columns) {
      for (int64_t group = tiles.first / tiles_; group * tiles_ < tiles.end; group++) {
        const Range own{most(0, tiles.first - group * tiles_), least(tiles_, tiles.end - group * tiles_)};
        const int64_t size = divide_up(own.size(), divide_up(own.size(), kBlockTiles));
        for (int64_t first = own.first; first < own.end; first += size) {
          run_block(group, Range{first, least(own.end, first + size)}.in_items(path_.tile_rows, layer_.rows),
                    columns.in_items(path_.tile_panels, weights_.panels));
        }
      }
    });
  }

 private:
  void run_block(int64_t group, Range rows, Range panels) const {
    const int64_t inputs = layer_.preparation.inputs, count = rows.size();
    Layout layout;
    const auto work = layout.add<float>(round_up(inputs, kRowPadding)), spare = layout.add<float>(inputs);
    const auto sums = layout.add<uint32_t>(2 * count * kStrip);
    const auto numbers = layout.add<uint8_t>(count * row_bytes_);
    const auto scales = layout.add<RowScale>(count);
    const auto places = layout.add<int64_t>(count);
    uint8_t* memory = layout.take(Use::kInner);
    const Prepared block{numbers.in(memory), scales.in(memory), places.in(memory)};

    const int64_t channels = layer_.sliding ? layer_.sliding->channels() / layer_.groups : 0;
    for (int64_t row = 0; row < count; row++) {
      const int64_t place = layer_.live ? layer_.live[rows.first + row] : rows.first + row;
      const float* source =
          layer_.sliding ? layer_.sliding->patch(layer_.input, place, group * channels, channels, spare.in(memory))
                         : layer_.input + place * inputs;
      float* normed = layer_.normed && !panels.first ? layer_.normed + place * inputs : nullptr;
      block.scales[row] =
          path_.prepare(layer_.preparation, source, normed, work.in(memory), block.numbers + row * row_bytes_);
      block.places[row] = place;
    }
    for (int64_t panel = panels.first; panel < panels.end; panel += kStrip / kPanel) {
      multiply(block, count, group, {panel, least(panels.end, panel + kStrip / kPanel)}, sums.in(memory));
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
