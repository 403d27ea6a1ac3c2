// The operators Winograd and ChainedWinograd: a 3 x 3 convolution in squares of 4 x 4 results. Each square's 6 x 6
// pixels become 36 points, and each point is a row of a product with weights of its own. That takes a quarter of the
// multiplications. It also makes rounding errors ten times as large, which int16 can afford and int8 cannot.
#include "band.h"
#include "operators.h"
#include "scratch.h"
#include "weights.h"

namespace modelport {
namespace {

class SquaresWork {
 public:
  SquaresWork(const Path& path, const Window& window, const Sliding& sliding, const Weights& weights,
              const BoundChain& source, const ChainedResult& result, Bounds bounds, int64_t outputs)
      : path_(path),
        window_(window),
        sliding_(sliding),
        weights_(weights),
        source_(source),
        result_(result),
        bounds_(bounds),
        outputs_(outputs),
        channels_(round_up(sliding.channels(), path.lanes)),
        row_bytes_(2 * round_up(sliding.channels(), 2 * kPanel)),
        across_(divide_up(sliding.columns(), kSquare)),
        down_(divide_up(sliding.rows(), kSquare)) {}

  void run(const Call& call) const {
    const auto panels = static_cast<double>(path_.tile_panels);
    const double points = kPoints * panels * weights_.cost();
    const double chain = 16 * panels * result_.cost() / static_cast<double>(weights_.panels);
    const Work work{sliding_.batch() * down_ * across_, divide_up(weights_.panels, path_.tile_panels),
                    points + 400 * panels + chain, 24 * source_.cost() + 45 * static_cast<double>(channels_),
                    4 * points};
    // With few squares, it pays to prepare them once, so that each thread reads only its share of the weights.
    const Work preparing{work.rows, 1, work.row_cost};
    Work multiplying = work;
    multiplying.row_cost /= 8;
    const bool is_small = work.rows && prepared_bytes(work.rows) <= kMostShared;
    uint8_t* shared = nullptr;
    if (is_small && call.plan(preparing).cost + call.plan(multiplying).cost < call.plan(work).cost) {
      shared = scratch(Use::kOuter, prepared_bytes(work.rows));
      call.share(preparing, [&](Range squares, Range) { prepare(squares, lay_out(shared, work.rows, squares.first)); });
    }
    // Weights that outgrow the second-level cache are read for each block, so there a block has more squares.
    const int64_t largest = path_.tile_rows * (weights_.steps * weights_.panels > 32 ? 4 : 2);
    call.share(shared ? multiplying : work, [&](Range squares, Range own) {
      const int64_t size = round_up(divide_up(squares.size(), divide_up(squares.size(), largest)), path_.tile_rows);
      for (int64_t first = squares.first; first < squares.end; first += size) {
        const Range block{first, least(squares.end, first + size)};
        const Prepared rows = shared ? lay_out(shared, work.rows, first)
                                     : lay_out(scratch(Use::kOuter, prepared_bytes(block.size())), block.size(), 0);
        if (!shared) prepare(block, rows);
        multiply(block, rows, own.in_items(path_.tile_panels, weights_.panels));
      }
    });
  }

 private:
  // The rounded rows of one point after another, and their scales square by square.
  struct Prepared {
    uint8_t* numbers;
    RowScale* scales;
    int64_t point_bytes;
  };

  // Odd numbers of cache lines lie between the points, so that they do not compete for places in the cache.
  int64_t point_bytes(int64_t squares) const { return (squares * row_bytes_) | kLine; }
  int64_t prepared_bytes(int64_t squares) const { return kPoints * (point_bytes(squares) + 8 * squares); }
  Prepared lay_out(uint8_t* memory, int64_t squares, int64_t first) const {
    auto* scales = reinterpret_cast<RowScale*>(memory + kPoints * point_bytes(squares));
    return {memory + first * row_bytes_, scales + first * kPoints, point_bytes(squares)};
  }

  // Squares that lie side by side, from the block's square `number` on.
  struct Run {
    int64_t image, top, left, number, count;
  };

  template <typename Visit>
  void for_runs(Range squares, const Visit& visit) const {
    for (int64_t square = squares.first; square < squares.end;) {
      const int64_t line = square / across_, place = square % across_;
      const int64_t count = least(squares.end - square, across_ - place);
      visit(Run{line / down_, line % down_ * kSquare, place * kSquare, square - squares.first, count});
      square += count;
    }
  }

  int64_t position_of(const Run& run) const {
    return (run.image * sliding_.rows() + run.top) * sliding_.columns() + run.left;
  }

  void prepare(Range squares, const Prepared& target) const {
    const int64_t point_floats = round_up(channels_, kPanel) | kPanel;
    Layout layout;
    const auto band = layout.add<float>((kSquare + 2) * (kSquare * least(squares.size(), across_) + 2) * channels_);
    const auto points = layout.add<float>(kPoints * point_floats);
    uint8_t* memory = layout.take(Use::kInner);
    const Preparation in_int16{Precision::kInt16, channels_, Norm::kNone, 0, nullptr, nullptr, nullptr, nullptr};
    for_runs(squares, [&](const Run& run) {
      const int64_t pitch = kSquare * run.count + 2;
      const Band own{run.image, run.top - window_.pads[0], run.left - window_.pads[1], kSquare + 2, pitch, channels_};
      fill_band(path_, source_, sliding_, own, band.in(memory));
      for (int64_t at = 0, row = run.number; at < run.count; at++, row++) {
        path_.spread_square(band.in(memory) + at * kSquare * channels_, pitch * channels_, channels_, points.in(memory),
                            point_floats);
        path_.round_rows(in_int16, {points.in(memory), kPoints, point_floats, target.numbers + row * row_bytes_,
                                    target.point_bytes, target.scales + row * kPoints});
      }
    });
  }

  void multiply(Range squares, const Prepared& prepared, Range panels) const {
    const int64_t rows = squares.size(), width = path_.tile_panels * kPanel, point_sums = (rows * width) | kPanel;
    auto* sums = reinterpret_cast<uint32_t*>(scratch(Use::kInner, 4 * kPoints * point_sums));
    const int64_t steps = weights_.steps, part_bytes = weights_.panels * steps * kLine;
    for (int64_t panel = panels.first; panel < panels.end; panel += path_.tile_panels) {
      const int64_t count = least(path_.tile_panels, panels.end - panel), column = panel * kPanel;
      for (int64_t point = 0; point < kPoints; point++) {
        path_.multiply({Precision::kInt16, prepared.numbers + point * prepared.point_bytes, rows, row_bytes_,
                        weights_.at(panel) + point * part_bytes, nullptr, count, steps, steps,
                        sums + point * point_sums, width, part_bytes});
      }
      const Strip strip = weights_.strip(nullptr, panel);
      for_runs(squares, [&](const Run& run) {
        for (int64_t at = 0, row = run.number; at < run.count; at++, row++) {
          const PointSums own{sums + row * width, point_sums, prepared.scales + row * kPoints, strip.column_scales,
                              weights_.panels * kPanel};
          const Square square{result_.data() + (position_of(run) + at * kSquare) * outputs_ + column,
                              least(kSquare, sliding_.rows() - run.top),
                              least(kSquare, sliding_.columns() - run.left - at * kSquare),
                              least(width, outputs_ - column),
                              sliding_.columns() * outputs_,
                              outputs_};
          path_.gather_square(own, strip.bias, bounds_, square);
        }
      });
    }
    for_runs(squares, [&](const Run& run) {
      const int64_t length = least(kSquare * run.count, sliding_.columns() - run.left);
      for (int64_t line = 0; line < least(kSquare, sliding_.rows() - run.top); line++) {
        const int64_t first = position_of(run) + line * sliding_.columns();
        result_.finish({first, first + length}, panels.in_items(kPanel, outputs_));
      }
    });
  }

  const Path& path_;
  const Window& window_;
  const Sliding& sliding_;
  const Weights& weights_;
  const BoundChain& source_;
  const ChainedResult& result_;
  const Bounds bounds_;
  const int64_t outputs_, channels_, row_bytes_, across_, down_;
};

// The weights have a part for each point, and the first part has the bias.
class Winograd : public Kernel {
 public:
  Winograd(const Attributes& attributes, Chain before, Chain after, size_t tensors)
      : window_(attributes),
        before_(std::move(before)),
        after_(std::move(after)),
        bounds_(after_.take_clipping()),
        outputs_(attributes.integer("outputs", 1)),
        tensors_(tensors) {
    const bool is_plain = window_.strides == Sizes{1, 1} && window_.dilations == Sizes{1, 1};
    require(is_plain && window_.taps == Sizes{3, 3}, "the window must be a plain one of 3 x 3");
  }

  void run(const Call& call) const override {
    std::vector<Tensor> tensors = call.input_and_rest(4, tensors_);
    const BoundChain source(before_, tensors);
    const Sliding sliding(window_, source.shape());
    const Weights weights = read_weights(call, Precision::kInt16, {kPoints, 1, sliding.channels(), outputs_}, 0);
    const ChainedResult result(call, path_, after_, std::move(tensors), sliding.result_shape(outputs_));
    SquaresWork(path_, window_, sliding, weights, source, result, bounds_, outputs_).run(call);
    result.close();
  }

 private:
  const Path& path_ = choose_path();
  const Window window_;
  const Chain before_;
  Chain after_;
  const Bounds bounds_;
  const int64_t outputs_;
  const size_t tensors_;  // How many of the inputs after the weights are the chains'.
};

}  // namespace

Kernel* make_winograd(const Attributes& attributes, Precision precision) {
  attributes.integer("groups", 1, 1);
  return new Winograd(attributes, Chain(), Chain(read_epilogue(attributes, precision), true), 1);
}

Kernel* make_chained_winograd(const Attributes& attributes, Precision precision) {
  return new Winograd(attributes, Chain(attributes, "before", precision), Chain(attributes, "after", precision),
                      SIZE_MAX);
}

}  // namespace modelport
