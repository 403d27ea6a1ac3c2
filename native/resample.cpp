// The operator Resample: images with channels last, read at a list of heights and one of widths. Between two pixels it
// interpolates linearly, so the lists say whether it resizes to the nearest pixel or bilinearly, and by what
// convention.
#include "operators.h"

namespace modelport {
namespace {

std::vector<Between> read_places(const Tensor& places, int64_t size, int64_t stride) {
  require(places.shape.size() == 1, "the places must have one axis");
  std::vector<Between> found;
  for (int64_t at = 0; at < places.size; at++) {
    const float place = places.as<float>()[at];
    require(size && place > -1 && place < static_cast<float>(size), "a place lies outside the image");
    const int64_t first = least(static_cast<int64_t>(place), size - 1);
    const float share = first + 1 < size && place > 0 ? place - static_cast<float>(first) : 0;
    found.push_back({first * stride, (first + (share > 0)) * stride, share});
  }
  return found;
}

class Resample : public Kernel {
 public:
  void run(const Call& call) const override {
    const Tensor input = call.input(0);
    const Sizes& shape = input.shape;
    require(shape.size() == 4, "the input must have four axes");
    const int64_t channels = shape[3], line_floats = shape[2] * channels;
    const std::vector<Between> down = read_places(call.input(1), shape[1], line_floats);
    const std::vector<Between> across = read_places(call.input(2), shape[2], channels);
    const auto lines = static_cast<int64_t>(down.size()), width = static_cast<int64_t>(across.size());
    float* result = call.output(0, {shape[0], lines, width, channels});
    if (!channels) return;
    call.share({shape[0] * lines, width, static_cast<double>(channels) / 2 + 8, 100}, [&](Range rows, Range columns) {
      for (int64_t row = rows.first; row < rows.end; row++) {
        path_.resample({input.as<float>() + row / lines * shape[1] * line_floats,
                        down[static_cast<size_t>(row % lines)], across.data() + columns.first, columns.size(), channels,
                        result + (row * width + columns.first) * channels});
      }
    });
  }

 private:
  const Path& path_ = choose_path();
};

}  // namespace

Kernel* make_resample(const Attributes&, Precision) { return new Resample; }

}  // namespace modelport
