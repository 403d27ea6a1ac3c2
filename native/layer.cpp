#include "layer.h"

#include "scratch.h"

namespace modelport {
namespace {

// A block of rows stays in the second-level cache while the weights stream past it.
constexpr int64_t kBlockRows = 11 * kTileRows;
constexpr int64_t kSumsBytes = kBlockRows * kStrip * 4;
// The runtime does not say how many threads it has. This many tasks keep a few of them evenly busy.
constexpr int64_t kEnoughTasks = 16;

// Whole tiles are fastest. But where each block is one of a few tasks, they are made equal and even in number, or a
// thread would wait for the last.
int64_t size_of_blocks(int64_t rows) {
  const int64_t blocks = divide_up(rows, kBlockRows);
  if (blocks < kEnoughTasks / 2) return round_up(divide_up(rows, blocks), kTileRows);
  return blocks > 2 * kEnoughTasks ? kBlockRows : divide_up(rows, round_up(blocks, 2));
}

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
        precision_(layer.precision),
        row_bytes_(row_bytes(layer.preparation.inputs, precision_)),
        floats_bytes_(round_up(layer.preparation.inputs, kRowPadding) * 4),
        steps_(count_steps(layer.preparation.inputs, precision_)),
        panels_(divide_up(layer.outputs, kPanel)),
        block_rows_(size_of_blocks(layer.rows)),
        blocks_(divide_up(layer.rows, block_rows_)) {}

  void run(const Call& call) const {
    const double work = static_cast<double>(layer_.rows * layer_.groups) * static_cast<double>(steps_ * panels_) * 2;
    if (blocks_ >= kEnoughTasks / 2 || layer_.groups > 1) {
      share_blocks(call, work);
    } else {
      share_strips(call, work);
    }
  }

 private:
  // With many rows, a task takes a block of them from the input to the result.
  void share_blocks(const Call& call, double work) const {
    call.share(layer_.groups * blocks_, work, [&](int64_t task) {
      const int64_t group = task / blocks_, first = task % blocks_ * block_rows_;
      const int64_t rows = least(block_rows_, layer_.rows - first);
      uint8_t* memory = scratch(Use::kInner, task_bytes() + prepared_bytes(rows));
      const Prepared block = lay_out(memory + task_bytes(), rows);
      prepare(group, first, rows, memory, block);
      for (int64_t panel = 0; panel < panels_; panel += kStrip / kPanel) {
        multiply(block, rows, group, panel, kStrip / kPanel, memory);
      }
    });
  }

  // With few, they are prepared once, and each thread reads only its share of the weights.
  void share_strips(const Call& call, double work) const {
    const Prepared all = lay_out(scratch(Use::kOuter, prepared_bytes(layer_.rows)), layer_.rows);
    const int64_t some = divide_up(layer_.rows, kEnoughTasks / 2);
    const double numbers = static_cast<double>(layer_.rows * layer_.preparation.inputs);
    call.share(divide_up(layer_.rows, some), numbers, [&](int64_t task) {
      const int64_t first = task * some;
      prepare(0, first, least(some, layer_.rows - first), scratch(Use::kInner, task_bytes()), from(all, first));
    });
    int64_t width = kStrip / kPanel;
    while (width > most(2, path_.tile_panels) && blocks_ * divide_up(panels_, width) < kEnoughTasks) width /= 2;
    call.share(divide_up(panels_, width) * blocks_, work, [&](int64_t task) {
      const int64_t first = task % blocks_ * block_rows_, rows = least(block_rows_, layer_.rows - first);
      multiply(from(all, first), rows, 0, task / blocks_ * width, width, scratch(Use::kInner, task_bytes()));
    });
  }

  // A task's memory first holds two rows of floats, and later two strips of sums.
  int64_t task_bytes() const { return 2 * most(floats_bytes_, kSumsBytes); }
  int64_t prepared_bytes(int64_t rows) const { return rows * (row_bytes_ + 16); }

  Prepared lay_out(uint8_t* memory, int64_t rows) const {
    auto* places = reinterpret_cast<int64_t*>(memory + rows * row_bytes_);
    return {memory, reinterpret_cast<RowScale*>(places + rows), places};
  }

  Prepared from(const Prepared& all, int64_t row) const {
    return {all.numbers + row * row_bytes_, all.scales + row, all.places + row};
  }

  void prepare(int64_t group, int64_t first, int64_t rows, uint8_t* memory, const Prepared& target) const {
    auto* work = reinterpret_cast<float*>(memory);
    auto* spare = reinterpret_cast<float*>(memory + floats_bytes_);
    const int64_t inputs = layer_.preparation.inputs;
    const int64_t channels = layer_.sliding ? layer_.sliding->channels() / layer_.groups : 0;
    for (int64_t row = 0; row < rows; row++) {
      const int64_t place = layer_.live ? layer_.live[first + row] : first + row;
      const float* source = layer_.sliding ? layer_.sliding->patch(place, group * channels, channels, spare)
                                           : layer_.input + place * inputs;
      float* normed = layer_.normed ? layer_.normed + place * inputs : nullptr;
      target.scales[row] = path_.prepare(layer_.preparation, source, normed, work, target.numbers + row * row_bytes_);
      target.places[row] = place;
    }
  }

  void multiply(const Prepared& block, int64_t rows, int64_t group, int64_t panel, int64_t width,
                uint8_t* memory) const {
    const int64_t panels = least(width, panels_ - panel), column = group * layer_.outputs + panel * kPanel;
    const Destination destination{layer_.result + column,
                                  layer_.residual ? layer_.residual + column : nullptr,
                                  block.places,
                                  rows,
                                  least(panels * kPanel, layer_.outputs - panel * kPanel),
                                  layer_.groups * layer_.outputs,
                                  layer_.residual_rows};
    const Strip strip = sum(block, rows, group * panels_ + panel, panels, memory);
    if (layer_.is_gated) {
      const Strip gated = sum(block, rows, panels_ + panel, panels, memory + kSumsBytes);
      path_.apply_epilogue(layer_.epilogue, strip, &gated, block.scales, destination);
    } else {
      path_.apply_epilogue(layer_.epilogue, strip, nullptr, block.scales, destination);
    }
  }

  // `panel` counts through all the parts.
  Strip sum(const Prepared& block, int64_t rows, int64_t panel, int64_t panels, uint8_t* sums) const {
    const int64_t columns = (layer_.is_gated ? 2 : layer_.groups) * panels_ * kPanel;
    const float* first = layer_.columns + panel * kPanel;
    for (int64_t at = 0; at < panels * kPanel; at += kPanel) {  // They come from memory too, while the sums are made.
      for (int64_t kind = 0; kind < 3; kind++) __builtin_prefetch(first + kind * columns + at);
    }
    const uint8_t* weights = layer_.weights + panel * steps_ / steps_in_line(precision_) * kLine;
    const uint8_t* multipliers = layer_.multipliers;
    const int64_t in_column = has_groups(precision_) ? 2 * steps_ / kGroupInputs : steps_ / kBlockSteps * 2;
    if (multipliers) multipliers += panel * in_column * kPanel;
    (has_groups(precision_) ? path_.multiply_groups : path_.multiply)(
        {precision_, block.numbers, rows, row_bytes_, weights, multipliers, panels, steps_, steps_, sums, kStrip});
    return {sums, first, first + columns, first + 2 * columns};
  }

  const Path& path_;
  const Layer& layer_;
  const Precision precision_;
  const int64_t row_bytes_, floats_bytes_, steps_, panels_, block_rows_, blocks_;
};

}  // namespace

void run_layer(const Call& call, const Path& path, const Layer& layer) {
  if (layer.rows) LayerWork(path, layer).run(call);
}

}  // namespace modelport
