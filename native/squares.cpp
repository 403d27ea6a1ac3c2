// A 3 x 3 convolution by Winograd's method, in squares of 4 x 4 results. Each square's 6 x 6 pixels become 36 points,
// and each point is a row of a product with weights of its own. That takes a quarter of the multiplications. It also
// makes rounding errors ten times as large, which int16 can afford and int8 cannot.
#include "layer.h"
#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kBlockSquares = 4 * kTileRows;
constexpr int64_t kEnoughBlocks = 8;
constexpr int64_t kPixels = kSquare * kSquare;

class SquaresWork {
 public:
  SquaresWork(const Path& path, const Layer& layer)
      : path_(path),
        layer_(layer),
        channels_(layer.preparation.inputs),
        row_bytes_(row_bytes(channels_, Precision::kInt16)),
        point_floats_(round_up(channels_, kRowPadding) + kPanel),
        steps_(count_steps(channels_, Precision::kInt16)),
        panels_(divide_up(layer.outputs, kPanel)),
        width_(most(2, path.tile_panels)),
        squares_(layer.sliding->squares()),
        block_(divide_up(squares_, count_blocks())),
        blocks_(divide_up(squares_, block_)) {}

  void run(const Call& call) const {
    const double work = static_cast<double>(squares_ * kPoints) * static_cast<double>(steps_ * panels_) * 2;
    if (blocks_ >= kEnoughBlocks) {
      call.share(blocks_, work, [&](int64_t block) {
        uint8_t* prepared = scratch(Use::kOuter, block_bytes());
        for (int64_t row = 0; row < rows_of(block); row++) prepare(block * block_ + row, prepared, row);
        for (int64_t panel = 0; panel < panels_; panel += width_) multiply(block, prepared, panel);
      });
      return;
    }
    // With few squares they are prepared once, and each thread reads only its share of the weights.
    uint8_t* all = scratch(Use::kOuter, blocks_ * block_bytes());
    call.share(squares_, work,
               [&](int64_t square) { prepare(square, all + square / block_ * block_bytes(), square % block_); });
    call.share(divide_up(panels_, width_) * blocks_, work, [&](int64_t task) {
      multiply(task % blocks_, all + task % blocks_ * block_bytes(), task / blocks_ * width_);
    });
  }

 private:
  int64_t count_blocks() const {
    const int64_t blocks = divide_up(squares_, kBlockSquares);
    return blocks < kEnoughBlocks ? blocks : round_up(blocks, 2);
  }
  int64_t rows_of(int64_t block) const { return least(block_, squares_ - block * block_); }

  // A block holds its rows by point, and then their scales by square.
  int64_t point_bytes() const { return (block_ * row_bytes_) | kLine; }
  int64_t block_bytes() const {
    return kPoints * point_bytes() + round_up(block_ * kPoints * int64_t{sizeof(RowScale)}, kLine);
  }
  RowScale* scales_of(uint8_t* block, int64_t row) const {
    return reinterpret_cast<RowScale*>(block + kPoints * point_bytes()) + row * kPoints;
  }

  void prepare(int64_t square, uint8_t* block, int64_t row) const {
    const float* pixels[kPoints];
    layer_.sliding->list_square(square, pixels);
    auto* points = reinterpret_cast<float*>(scratch(Use::kInner, kPoints * point_floats_ * 4));
    path_.spread_square(pixels, channels_, points, point_floats_);
    for (int64_t point = 0; point < kPoints; point++) {
      uint8_t* target = block + point * point_bytes() + row * row_bytes_;
      scales_of(block, row)[point] =
          path_.prepare(layer_.preparation, points + point * point_floats_, nullptr, nullptr, target);
    }
  }

  void multiply(int64_t block, uint8_t* prepared, int64_t panel) const {
    const int64_t rows = rows_of(block), panels = least(width_, panels_ - panel), column = panel * kPanel;
    const int64_t width = panels * kPanel, point_sums = (rows * width) | kPanel;
    auto* sums = reinterpret_cast<uint32_t*>(scratch(Use::kInner, (kPoints * point_sums + kPixels * kStrip) * 4));
    for (int64_t point = 0; point < kPoints; point++) {
      const uint8_t* weights = layer_.weights + (point * panels_ + panel) * steps_ * kLine;
      path_.multiply({Precision::kInt16, prepared + point * point_bytes(), rows, row_bytes_, weights, nullptr, panels,
                      steps_, steps_, sums + point * point_sums, width, panels_ * steps_ * kLine});
    }
    auto* pixels = reinterpret_cast<float*>(sums + kPoints * point_sums);
    for (int64_t row = 0; row < rows; row++) {
      const PointSums square{sums + row * width, point_sums, scales_of(prepared, row), layer_.columns + column,
                             panels_ * kPanel};
      path_.gather_square(square, width, pixels);
      apply_epilogue(block * block_ + row, pixels, column, least(width, layer_.outputs - column));
    }
  }

  // A square at the edge has lines that are short, or missing.
  void apply_epilogue(int64_t square, const float* pixels, int64_t column, int64_t columns) const {
    const Sliding::Square where = layer_.sliding->place_of(square);
    const float* bias = layer_.columns + 2 * kPoints * panels_ * kPanel + column;
    const RowScale unscaled[kPixels] = {};
    int64_t places[kPixels];
    for (int64_t pixel = 0; pixel < kPixels; pixel++)
      places[pixel] = where.first + pixel / kSquare * where.stride + pixel % kSquare;
    Epilogue in_floats = layer_.epilogue;
    in_floats.precision = Precision::kFp32;
    const int64_t run = where.columns == kSquare ? where.lines * kSquare : where.columns;
    for (int64_t first = 0; first < where.lines * kSquare; first += most(run, kSquare)) {
      const float* residual = layer_.residual ? layer_.residual + column : nullptr;
      const Destination to{layer_.result + column, residual, places + first, run, columns, layer_.outputs,
                           layer_.residual_rows};
      path_.apply_epilogue(in_floats, {pixels + first * kStrip, nullptr, nullptr, bias}, nullptr, unscaled, to);
    }
  }

  const Path& path_;
  const Layer& layer_;
  const int64_t channels_, row_bytes_, point_floats_, steps_, panels_, width_, squares_, block_, blocks_;
};

}  // namespace

void run_squares(const Call& call, const Path& path, const Layer& layer) {
  if (layer.rows) SquaresWork(path, layer).run(call);
}

}  // namespace modelport
