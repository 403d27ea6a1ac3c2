// The operator Direct: a convolution that multiplies its input where it lies, with a chain before and after it.
//
// A window's input is rounded once for each tile of positions, with one scale, and the taps are offsets into that. The
// tiles follow from the shapes alone, so no answer depends on the threads. With no window, each row has its own scale.
#include <algorithm>
#include <cmath>
#include <optional>

#include "band.h"
#include "operators.h"
#include "scratch.h"
#include "tiling.h"
#include "weights.h"

namespace modelport {
namespace {

// Small tiles have finer scales, but round more of their neighbours' pixels again. That may take this share of the
// time.
constexpr double kHaloShare = 0.02;
constexpr int64_t kLargeBand = 1 << 15, kBlockTiles = 11;
constexpr int64_t kBlockFloats = 6 << 10;  // Rows that stay in the first-level cache from the input to the result.
constexpr double kMostBandFloats = 1 << 28;

struct Operands {
  const Path& path;
  const Weights& weights;
  const BoundChain& source;
  const ChainedResult& result;
  Bounds bounds;
  int64_t channels, outputs;  // The channels are padded.

  // Those of its panels that a range of the grid's columns stands for.
  Range panels_of(Range columns) const { return columns.in_items(path.tile_panels, weights.panels); }
  Range columns_of(Range panels) const { return panels.in_items(kPanel, outputs); }

  Work work(int64_t tiles, double row_cost) const {
    const auto rows = static_cast<double>(path.tile_rows), panels = static_cast<double>(path.tile_panels);
    const double chain = result.cost() / static_cast<double>(weights.panels);
    return {tiles, divide_up(weights.panels, path.tile_panels), rows * panels * (weights.cost() + chain),
            rows * row_cost, 4 * panels * weights.cost()};
  }

  Preparation preparation(int64_t inputs) const {
    const float* gain = weights.channels + 2 * channels;
    return {weights.precision, inputs, Norm::kNone, 0, nullptr, nullptr, gain, gain + channels};
  }

  void multiply(const Patches& patches, Range panels, float* first_row) const {
    const Range columns = columns_of(panels);
    path.convolve({weights.precision, patches, weights.at(panels.first), weights.multipliers_at(panels.first),
                   weights.steps, columns.size(), weights.strip(nullptr, panels.first), bounds,
                   bounds.low != -INFINITY || bounds.high != INFINITY, first_row + columns.first});
  }
};

// For each run of steps that lie together, its offset in bytes from its patch's start. Those past the last tap meet
// weights of zero.
int64_t list_offsets(const Weights& weights, const Sizes& tap_offsets, int64_t channels, int32_t* offsets) {
  const int64_t run_bytes = 4 * steps_in_run(weights.precision), bytes = channels * item_bytes(weights.precision);
  int64_t count = 0;
  for (int64_t tap : tap_offsets) {
    for (int64_t at = 0; at < bytes; at += run_bytes) offsets[count++] = static_cast<int32_t>(tap + at);
  }
  const int64_t runs = weights.precision == Precision::kInt8Blocks ? 4 * weights.steps / run_bytes : count;
  while (count < runs) offsets[count++] = 0;
  return runs;
}

void run_pointwise(const Call& call, const Operands& job) {
  const Precision precision = job.weights.precision;
  const BoundChain& source = job.source;
  const int64_t inputs = source.columns(), tile_rows = job.path.tile_rows;
  // Large weights are read from the second-level cache, or from memory, once for each block.
  const int64_t fewest = job.weights.steps * job.weights.panels > 1024 ? kBlockTiles * tile_rows : 4 * tile_rows;
  const int64_t block = most(fewest, kBlockFloats / (inputs + job.outputs) / tile_rows * tile_rows);
  const int64_t row_floats = round_up(inputs, kPanel), rounded_bytes = row_bytes(inputs, precision);
  const Rows plain = source.in_place();
  const double row_cost = (plain.first ? 0 : source.cost()) + static_cast<double>(inputs) / 2;

  call.share(job.work(divide_up(source.rows(), tile_rows), row_cost), [&](Range tiles, Range own) {
    const Range rows = tiles.in_items(tile_rows, source.rows()), panels = job.panels_of(own);
    const int64_t size = round_up(divide_up(rows.size(), divide_up(rows.size(), block)), tile_rows);
    Layout layout;
    const auto floats = layout.add<float>(plain.first ? 0 : size * row_floats);
    const auto rounded = layout.add<uint8_t>(size * rounded_bytes);
    const auto scales = layout.add<RowScale>(size);
    const auto starts = layout.add<const uint8_t*>(size);
    const auto places = layout.add<int64_t>(size);
    const auto offsets = layout.add<int32_t>(job.weights.steps);
    uint8_t* memory = layout.take(Use::kInner);
    const int64_t runs = list_offsets(job.weights, {0}, job.channels, offsets.in(memory));
    const int64_t stride = plain.first ? plain.stride : row_floats;
    for (int64_t row = 0; row < size; row++) places.in(memory)[row] = row * job.outputs;
    for (int64_t first = rows.first; first < rows.end; first += size) {
      const Range some{first, least(rows.end, first + size)};
      const float* given = plain.first ? plain.first + first * stride : floats.in(memory);
      if (!plain.first) source.run(job.path, some, {0, inputs}, floats.in(memory), stride);
      const auto* left = reinterpret_cast<const uint8_t*>(given);
      if (precision != Precision::kFp32) {
        left = rounded.in(memory);
        job.path.round_rows(job.preparation(inputs),
                            {given, some.size(), stride, rounded.in(memory), rounded_bytes, scales.in(memory)});
      }
      const Rows next = source.first_operand(least(some.end, rows.end - 1));
      const int64_t left_stride = precision == Precision::kFp32 ? 4 * stride : rounded_bytes;
      for (int64_t row = 0; row < some.size(); row++) starts.in(memory)[row] = left + row * left_stride;
      job.multiply({starts.in(memory), places.in(memory), scales.in(memory), some.size(), offsets.in(memory), runs,
                    next.first, 4 * next.stride * least(size, rows.end - some.end)},
                   panels, job.result.data() + first * job.outputs);
      job.result.finish(some, job.columns_of(panels));
    }
  });
}

Tiling choose_tiling(const Operands& job, const Window& window, const Sliding& sliding) {
  const auto channels = static_cast<double>(job.channels), pixel_cost = job.source.cost() + channels / 2;
  const double allowed = kHaloShare * job.weights.cost() * static_cast<double>(job.weights.panels);
  Tiling chosen(window, sliding, kLargestTile);
  const double fewest_pixels = chosen.pixels_for_each();
  for (int64_t positions = kLargestTile / 2; positions >= kSmallestTile; positions /= 2) {
    const Tiling smaller(window, sliding, positions);
    const double more = smaller.pixels_for_each() - fewest_pixels;
    const bool outgrows_cache = chosen.pixels() * channels > kLargeBand && more < fewest_pixels;
    if (!outgrows_cache && (is_float(job.weights.precision) || more * pixel_cost > allowed)) break;
    chosen = smaller;
  }
  require(chosen.pixels() * channels <= kMostBandFloats, "the window reaches too far");
  return chosen;
}

class WindowWork {
 public:
  WindowWork(const Operands& job, const Window& window, const Sliding& sliding)
      : job_(job),
        window_(window),
        sliding_(sliding),
        tiling_(choose_tiling(job, window, sliding)),
        item_(item_bytes(job.weights.precision)),
        pitch_(tiling_.reach(1, tiling_.width)),
        band_room_(round_up(tiling_.reach(0, tiling_.lines) * pitch_ * job.channels + kRowPadding, kLine)),
        block_(most(kBlockTiles * job.path.tile_rows, round_up(tiling_.lines * tiling_.width, job.path.tile_rows))),
        bands_(divide_up(block_, tiling_.lines * tiling_.width) + 1) {}

  void run(const Call& call) const {
    const int64_t tile_rows = job_.path.tile_rows;
    const double pixel_cost = job_.source.cost() + static_cast<double>(job_.channels) / 2;
    Work work = job_.work(divide_up(sliding_.positions(), tile_rows), tiling_.pixels_for_each() * pixel_cost);
    work.task_cost = tiling_.pixels() * pixel_cost;  // A band that two tasks share is made twice.
    call.share(work, [&](Range rows, Range own) {
      const Memory memory = lay_out();
      for (Range rest = rows.in_items(tile_rows, sliding_.positions()); rest.size();) {
        rest.first += run_block(rest, job_.panels_of(own), memory);
      }
    });
  }

 private:
  // Some positions of a tile. `corner` is the row of the result for its first.
  struct Piece {
    Tiling::Tile tile;
    Range positions;
    int64_t corner;
  };
  struct Memory {
    float* floats;
    uint8_t* bands;
    Piece* pieces;
    RowScale* scales;
    const uint8_t** starts;
    int64_t* places;
    int32_t* offsets;
    int64_t runs;
  };

  Memory lay_out() const {
    Layout layout;
    const auto floats = layout.add<float>(item_ == 4 ? 0 : band_room_);
    const auto bands = layout.add<uint8_t>(bands_ * band_room_ * item_);
    const auto pieces = layout.add<Piece>(bands_);
    const auto scales = layout.add<RowScale>(block_);
    const auto starts = layout.add<const uint8_t*>(block_);
    const auto places = layout.add<int64_t>(block_);
    const auto offsets = layout.add<int32_t>(job_.weights.steps);
    uint8_t* memory = layout.take(Use::kInner);
    Sizes taps;
    for (int64_t y = 0; y < window_.taps[0]; y++) {
      for (int64_t x = 0; x < window_.taps[1]; x++) {
        taps.push_back((y * window_.dilations[0] * pitch_ + x * window_.dilations[1]) * job_.channels * item_);
      }
    }
    const int64_t runs = list_offsets(job_.weights, taps, job_.channels, offsets.in(memory));
    return {floats.in(memory), bands.in(memory),  pieces.in(memory),  scales.in(memory),
            starts.in(memory), places.in(memory), offsets.in(memory), runs};
  }

  // Takes as many of the tiles as fill a block, and returns the count of their positions.
  int64_t run_block(Range rest, Range panels, const Memory& memory) const {
    const int64_t columns = sliding_.columns(), in_image = sliding_.rows() * columns;
    int64_t rows = 0, count = 0;
    for (; count < bands_ && rows < rest.size(); count++) {
      const int64_t image = (rest.first + rows) / in_image;
      const auto [tile, first] = tiling_.find(rest.first + rows - image * in_image);
      const int64_t size = least(rest.size() - rows, tile.lines * tile.width - first);
      if (rows + size > block_) break;
      memory.pieces[count] = {tile, {first, first + size}, image * in_image + tile.top * columns + tile.left};
      prepare(image, memory.pieces[count], memory.bands + count * band_room_ * item_, rows, memory);
      rows += size;
    }
    job_.multiply({memory.starts, memory.places, memory.scales, rows, memory.offsets, memory.runs, memory.bands, 0},
                  panels, job_.result.data());
    for (const Piece* piece = memory.pieces; piece < memory.pieces + count; piece++) {
      // The lines of a tile that is as wide as the image follow each other.
      const int64_t width = piece->tile.width == columns ? piece->positions.end : piece->tile.width;
      for_lines(width, piece->positions, [&](int64_t y, Range own) {
        const int64_t line = piece->corner + y * columns;
        job_.result.finish({line + own.first, line + own.end}, job_.columns_of(panels));
      });
    }
    return rows;
  }

  // Its positions become the block's rows from `row` on.
  void prepare(int64_t image, const Piece& piece, uint8_t* target, int64_t row, const Memory& memory) const {
    const Tiling::Tile& tile = piece.tile;
    const int64_t top = tile.top * window_.strides[0] - window_.pads[0];
    const int64_t left = tile.left * window_.strides[1] - window_.pads[1];
    const Band band{image, top, left, tiling_.reach(0, tile.lines), pitch_, job_.channels};
    fill_band(job_.path, job_.source, sliding_, band, item_ == 4 ? reinterpret_cast<float*>(target) : memory.floats);
    if (item_ != 4) {
      const int64_t taps = window_.taps[0] * window_.taps[1];
      const RowScale scale =
          job_.path.round_band(job_.preparation(job_.channels), memory.floats, band.floats(), taps, target);
      std::fill_n(memory.scales + row, piece.positions.size(), scale);
    }
    const int64_t pixel_bytes = job_.channels * item_, outputs = job_.outputs;
    const int64_t down = window_.strides[0] * pitch_ * pixel_bytes, across = window_.strides[1] * pixel_bytes;
    for_lines(tile.width, piece.positions, [&](int64_t y, Range own) {
      const int64_t line = piece.corner + y * sliding_.columns();
      for (int64_t x = own.first; x < own.end; x++, row++) {
        memory.starts[row] = target + y * down + x * across;
        memory.places[row] = (line + x) * outputs;
      }
    });
  }

  template <typename Visit>
  static void for_lines(int64_t width, Range positions, const Visit& visit) {
    for (int64_t y = positions.first / width; y * width < positions.end; y++) {
      visit(y, Range{most(0, positions.first - y * width), least(width, positions.end - y * width)});
    }
  }

  const Operands& job_;
  const Window& window_;
  const Sliding& sliding_;
  const Tiling tiling_;
  const int64_t item_, pitch_, band_room_, block_, bands_;
};

class Direct : public Kernel {
 public:
  Direct(const Attributes& attributes, Precision precision)
      : precision_(precision),
        window_(attributes),
        before_(attributes, "before", precision),
        after_(attributes, "after", precision),
        bounds_(after_.take_clipping()),
        inputs_(attributes.integer("inputs", 1)),
        outputs_(attributes.integer("outputs", 1)),
        is_pointwise_(window_.taps == Sizes{1, 1} && window_.strides == Sizes{1, 1} && window_.pads == Sizes(4)) {}

  void run(const Call& call) const override {
    std::vector<Tensor> tensors = call.input_and_rest(precision_ == Precision::kInt8Blocks ? 5 : 4);
    const BoundChain source(before_, tensors);
    require(!source.shape().empty() && source.columns() == inputs_,
            "the input does not have as many channels as the weights");
    const int64_t channels = round_up(inputs_, 4 * steps_in_run(precision_) / item_bytes(precision_));
    const Weights weights =
        read_weights(call, precision_, {1, window_.taps[0] * window_.taps[1], channels, outputs_}, 4);
    std::optional<Sliding> sliding;
    Sizes shape = is_pointwise_ ? source.shape() : sliding.emplace(window_, source.shape()).result_shape(0);
    shape.back() = outputs_;
    const ChainedResult result(call, path_, after_, std::move(tensors), shape);
    const Operands job{path_, weights, source, result, bounds_, channels, outputs_};
    if (is_pointwise_) {
      run_pointwise(call, job);
    } else if (sliding->positions()) {
      WindowWork(job, window_, *sliding).run(call);
    }
    result.close();
  }

 private:
  const Path& path_ = choose_path();
  const Precision precision_;
  const Window window_;
  const Chain before_;
  Chain after_;
  const Bounds bounds_;
  const int64_t inputs_, outputs_;
  const bool is_pointwise_;
};

}  // namespace

Kernel* make_direct(const Attributes& attributes, Precision precision) { return new Direct(attributes, precision); }

}  // namespace modelport
