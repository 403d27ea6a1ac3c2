// The operator Spectrum: the short-time Fourier transform of real signals, or its power.
#include <cmath>

#include "operators.h"

namespace modelport {
namespace {

constexpr int64_t kLongestFrame = 1 << 16;

Sizes factorise(int64_t points) {
  Sizes radices;
  for (; points % 4 == 0; points /= 4) radices.push_back(4);
  for (int64_t radix = 2; radix <= kLargestRadix; radix++) {
    for (; points % radix == 0; points /= radix) radices.push_back(radix);
  }
  require(points == 1, "the length has a prime factor above 31");
  return radices;
}

// With exact zeros: the phase of a real bin hangs on them.
float snapped(double value) { return std::fabs(value) < 1e-12 ? 0.0f : static_cast<float>(value); }

class Spectrum : public Kernel {
 public:
  explicit Spectrum(const Attributes& attributes) {
    const int64_t length = attributes.integer("length", 2, kLongestFrame), points = length % 2 ? length : length / 2;
    radices_ = factorise(points);
    for (int64_t turn = 0; turn < length; turn++) {
      const double angle = -2 * M_PI * static_cast<double>(turn) / static_cast<double>(length);
      cosines_.push_back(snapped(std::cos(angle)));
      sines_.push_back(snapped(std::sin(angle)));
    }
    plan_ = {length,
             points,
             attributes.integer("bins", 1, length),
             attributes.integer("hop", 1),
             attributes.integer("power", 0, 1) == 1,
             radices_.data(),
             cosines_.data(),
             sines_.data()};
  }

  // [batch, samples] to [batch, bins, frames], or with the real and then the imaginary parts to twice the bins.
  void run(const Call& call) const override {
    const Tensor signal = call.input(0), window = call.input(1);
    require(signal.shape.size() == 2, "the signal must have two axes");
    require(window.shape == Sizes{plan_.length}, "the window does not have the frames' length");
    const int64_t batch = signal.shape[0], samples = signal.shape[1];
    require(samples >= plan_.length, "the signal is shorter than a frame");
    const int64_t frames = (samples - plan_.length) / plan_.hop + 1, rows = plan_.bins * (plan_.is_power ? 1 : 2);
    float* result = call.output(0, {batch, rows, frames});
    const int64_t runs = divide_up(frames, path_.lanes);
    const double work = static_cast<double>(batch * runs) * static_cast<double>(plan_.length) * 20;
    call.share(batch * runs, work, [&](int64_t task) {
      const int64_t sequence = task / runs, frame = task % runs * path_.lanes;
      path_.transform(plan_, signal.as<float>() + sequence * samples + frame * plan_.hop, window.as<float>(),
                      least(path_.lanes, frames - frame), result + sequence * rows * frames + frame, frames);
    });
  }

 private:
  const Path& path_ = choose_path();
  Sizes radices_;
  std::vector<float> cosines_, sines_;
  FourierPlan plan_;
};

}  // namespace

Kernel* make_spectrum(const Attributes& attributes, Precision) { return new Spectrum(attributes); }

}  // namespace modelport
