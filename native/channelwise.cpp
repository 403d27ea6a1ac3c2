// Max pooling and depthwise convolution, in which each channel stays by itself.
#include "chain.h"
#include "operators.h"
#include "scratch.h"
#include "window.h"

namespace modelport {
namespace {

constexpr int64_t kBlockFloats = 4 << 10;  // Results that are still in the first-level cache when their chain runs.

// How many taps along a line share their pixels in registers.
int64_t taps_in_span(const Window& window) {
  if (window.dilations[1] != 1 || window.strides[1] > 2) return 1;
  for (int64_t taps : {7, 5, 3}) {
    if (window.taps[1] % taps == 0) return taps;
  }
  return 1;
}

class ChannelwiseWork {
 public:
  // With no weights, it takes the largest value.
  ChannelwiseWork(const Window& window, const Sliding& sliding, const float* image, const float* weights,
                  const float* bias, Bounds bounds)
      : window_(window),
        sliding_(sliding),
        image_(image),
        weights_(weights),
        bias_(bias),
        bounds_(bounds),
        span_taps_(weights ? taps_in_span(window) : 1),
        across_(divide_up(sliding.columns(), kSweepPositions)) {}

  void run(const Call& call, const Path& path, const ChainedResult& result) const {
    const int64_t channels = sliding_.channels(), taps = window_.taps[0] * window_.taps[1];
    const int64_t panels = divide_up(channels, kPanel);
    const double cost = static_cast<double>(2 * taps + 6) + result.cost() / static_cast<double>(panels);
    const Work work{sliding_.batch() * sliding_.rows() * across_, panels, kSweepPositions * cost,
                    static_cast<double>(100 + 10 * taps / span_taps_)};
    call.share(work, [&](Range sweeps, Range own) {
      const Range columns = own.in_items(kPanel, channels);
      auto* spans = reinterpret_cast<Span*>(scratch(Use::kInner, taps * int64_t{sizeof(Span)}));
      int64_t line = sweeps.first / across_, x = sweeps.first % across_ * kSweepPositions;
      int64_t finished = line * sliding_.columns() + x;
      for (int64_t sweep = sweeps.first; sweep < sweeps.end; sweep++) {
        const int64_t position = line * sliding_.columns() + x, count = least(kSweepPositions, sliding_.columns() - x);
        const int64_t spacing = span_taps_ == 1 ? window_.strides[1] : 1;
        const Sweep job{image_ + columns.first,
                        spacing * channels,
                        spans,
                        list_spans(line, x, spacing, spans),
                        span_taps_,
                        span_taps_ == 1 ? 1 : window_.strides[1],
                        weights_ ? weights_ + columns.first : nullptr,
                        bias_ ? bias_ + columns.first : nullptr,
                        bounds_,
                        result.data() + position * channels + columns.first,
                        count,
                        columns.size(),
                        channels};
        path.sweep(job);
        if ((position + count - finished) * columns.size() >= kBlockFloats || sweep + 1 == sweeps.end) {
          result.finish({finished, position + count}, columns);
          finished = position + count;
        }
        x += kSweepPositions;
        if (x >= sliding_.columns()) x = 0, line++;
      }
    });
    result.close();
  }

 private:
  // `line` counts through the batch. A span's pixels are `spacing` apart.
  int64_t list_spans(int64_t line, int64_t x, int64_t spacing, Span* spans) const {
    const int64_t image = line / sliding_.rows(), top = line % sliding_.rows() * window_.strides[0] - window_.pads[0];
    const int64_t width = sliding_.width(), channels = sliding_.channels();
    const int64_t pixels = span_taps_ == 1 ? kSweepPositions : (kSweepPositions - 1) * window_.strides[1] + span_taps_;
    int64_t count = 0;
    for (int64_t column = 0; column < window_.taps[1]; column += span_taps_) {
      const int64_t left = x * window_.strides[1] - window_.pads[1] + column * window_.dilations[1];
      const bool fits = left + (pixels - 1) * spacing < width;
      const int64_t first = left < 0 ? divide_up(-left, spacing) : 0;
      const int64_t end = fits ? pixels : divide_up(most(0, width - left), spacing);
      if (first >= end) continue;
      const uint32_t inside = (1u << end) - (1u << first);
      for (int64_t row = 0; row < window_.taps[0]; row++) {
        const int64_t y = top + row * window_.dilations[0];
        if (y < 0 || y >= sliding_.height()) continue;
        const int64_t offset = ((image * sliding_.height() + y) * width + left) * channels;
        spans[count++] = {offset, (row * window_.taps[1] + column) * channels, inside};
      }
    }
    return count;
  }

  const Window& window_;
  const Sliding& sliding_;
  const float *image_, *weights_, *bias_;
  const Bounds bounds_;
  const int64_t span_taps_, across_;
};

class Channelwise : public Kernel {
 public:
  Channelwise(const Attributes& attributes, Chain after, bool has_weights)
      : window_(attributes, !has_weights),
        after_(std::move(after)),
        bounds_(after_.take_clipping()),
        has_weights_(has_weights) {}

  void run(const Call& call) const override {
    std::vector<Tensor> tensors = call.input_and_rest(has_weights_ ? 3 : 1);
    const Sliding sliding(window_, tensors[0].shape);
    const float *image = tensors[0].as<float>(), *weights = nullptr, *bias = nullptr;
    if (has_weights_) {
      const Tensor taps = call.input(1), terms = call.input(2);
      const Sizes expected{window_.taps[0] * window_.taps[1], sliding.channels()};
      require(taps.shape == expected, "the weights do not have the shape [taps, channels]");
      require(terms.shape == Sizes{sliding.channels()}, "the bias does not have a number for each channel");
      weights = taps.as<float>(), bias = terms.as<float>();
    }
    const ChainedResult result(call, path_, after_, std::move(tensors), sliding.result_shape(sliding.channels()));
    ChannelwiseWork(window_, sliding, image, weights, bias, bounds_).run(call, path_, result);
  }

 private:
  const Path& path_ = choose_path();
  const Window window_;
  Chain after_;
  const Bounds bounds_;
  const bool has_weights_;
};

}  // namespace

Kernel* make_pooling(const Attributes& attributes, Precision) { return new Channelwise(attributes, Chain(), false); }

Kernel* make_depthwise(const Attributes& attributes, Precision precision) {
  return new Channelwise(attributes, Chain(read_epilogue(attributes, precision), false), true);
}

Kernel* make_chained_depthwise(const Attributes& attributes, Precision) {
  return new Channelwise(attributes, Chain(attributes, "after"), true);
}

}  // namespace modelport
