// Max pooling and depthwise convolution, in which each channel stays by itself. They are here so that a network need
// not leave the channels-last layout between its other convolutions.
#include "operators.h"
#include "scratch.h"
#include "window.h"

namespace modelport {
namespace {

constexpr int64_t kPositionsInTask = 64;

// Calls `work(taps, result)` for each position.
template <typename Work>
void slide(const Call& call, const Window& window, const Sliding& sliding, const Work& work) {
  const int64_t channels = sliding.channels(), taps = window.taps[0] * window.taps[1];
  float* result = call.output(0, sliding.result_shape(channels));
  const int64_t positions = sliding.positions();
  const double vectors = static_cast<double>(positions * channels) * static_cast<double>(taps) / 8;
  call.share(divide_up(positions, kPositionsInTask), vectors, [&](int64_t task) {
    auto* numbers = reinterpret_cast<int64_t*>(scratch(Use::kInner, taps * 16));
    auto* pixels = reinterpret_cast<const float**>(numbers + taps);
    const int64_t end = least(positions, (task + 1) * kPositionsInTask);
    for (int64_t position = task * kPositionsInTask; position < end; position++) {
      const int64_t count = sliding.list_taps(position, pixels, numbers);
      work(Taps{pixels, numbers, count, channels}, result + position * channels);
    }
  });
}

class Pooling : public Kernel {
 public:
  explicit Pooling(const Attributes& attributes) : window_(attributes) {}

  void run(const Call& call) const override { slide(call, window_, Sliding(window_, call.input(0)), path_.pool); }

 private:
  const Path& path_ = choose_path();
  Window window_;
};

class Depthwise : public Kernel {
 public:
  explicit Depthwise(const Attributes& attributes)
      : window_(attributes), epilogue_(read_epilogue(attributes, Precision::kFp32)) {}

  void run(const Call& call) const override {
    const Tensor weights = call.input(1), bias = call.input(2);
    const Sliding sliding(window_, call.input(0));
    const Sizes expected{window_.taps[0] * window_.taps[1], sliding.channels()};
    require(weights.shape == expected, "the weights do not have the shape [taps, channels]");
    require(bias.shape == Sizes{sliding.channels()}, "the bias does not have a number for each channel");
    slide(call, window_, sliding, [&](const Taps& taps, float* result) {
      path_.filter(taps, weights.as<float>(), bias.as<float>(), epilogue_, result);
    });
  }

 private:
  const Path& path_ = choose_path();
  Window window_;
  Epilogue epilogue_;
};

}  // namespace

Kernel* make_pooling(const Attributes& attributes, Precision) { return new Pooling(attributes); }
Kernel* make_depthwise(const Attributes& attributes, Precision) { return new Depthwise(attributes); }

}  // namespace modelport
