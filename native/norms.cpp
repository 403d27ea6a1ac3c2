// The operators Means and Moments, which sum each image's channels over its positions, and Norm, which takes a row.
#include <cmath>

#include "operators.h"
#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kChunkRows = 256;  // They are summed in floats, and the chunks in doubles.

// For each image, chunk and channel, the sums of the values and of their squares, less the chunk's first row if asked.
class ChunkSums {
 public:
  ChunkSums(const Call& call, const Path& path, const Tensor& input, bool is_centred) : data_(input.as<float>()) {
    const Sizes& shape = input.shape;
    require(shape.size() >= 3, "the input must have a batch, positions and channels");
    images = shape[0], channels = shape.back(), positions = 1;
    for (size_t axis = 1; axis + 1 < shape.size(); axis++) positions *= shape[axis];
    chunks = divide_up(positions, kChunkRows);
    padded_ = round_up(channels, kPanel);
    result_shape = Sizes(shape.size(), 1);
    result_shape[0] = images, result_shape.back() = channels;
    sums_ = reinterpret_cast<float*>(scratch(Use::kOuter, 8 * images * chunks * padded_));
    const Work work{images * chunks, padded_ / kPanel, 6 * static_cast<double>(least(positions, kChunkRows)), 1000};
    call.share(work, [&](Range numbers, Range panels) {
      const Range own = panels.in_items(kPanel, channels);
      for (int64_t number = numbers.first; number < numbers.end; number++) {
        float* target = sums_ + 2 * number * padded_ + own.first;
        path.sum_columns({first_row(number) + own.first, rows_of(number), own.size(), channels, is_centred, target,
                          target + padded_});
      }
    });
  }

  // A chunk's `number` counts through the batch.
  const float* first_row(int64_t number) const {
    return data_ + (number / chunks * positions + number % chunks * kChunkRows) * channels;
  }
  int64_t rows_of(int64_t number) const { return least(kChunkRows, positions - number % chunks * kChunkRows); }
  const float* sums(int64_t number) const { return sums_ + 2 * number * padded_; }
  const float* squares(int64_t number) const { return sums(number) + padded_; }

  int64_t images, positions, channels, chunks;
  Sizes result_shape;

 private:
  const float* data_;
  float* sums_;
  int64_t padded_;
};

// Of the values, or of their squares.
class Means : public Kernel {
 public:
  explicit Means(const Attributes& attributes) : is_squared_(attributes.integer("squared", 0, 1)) {}

  void run(const Call& call) const override {
    const ChunkSums found(call, path_, call.input(0), false);
    float* result = call.output(0, found.result_shape);
    const double share = 1 / static_cast<double>(found.positions);
    for (int64_t image = 0; image < found.images; image++) {
      for (int64_t channel = 0; channel < found.channels; channel++) {
        double sum = 0;
        for (int64_t number = image * found.chunks; number < (image + 1) * found.chunks; number++) {
          sum += (is_squared_ ? found.squares(number) : found.sums(number))[channel];
        }
        *result++ = static_cast<float>(sum * share);
      }
    }
  }

 private:
  const Path& path_ = choose_path();
  const bool is_squared_;
};

// The gain and the offset by which a group norm, with its scale and its shift, changes each image's channels.
class Moments : public Kernel {
 public:
  explicit Moments(const Attributes& attributes)
      : groups_(attributes.integer("groups", 1)), epsilon_(attributes.number("epsilon")) {}

  void run(const Call& call) const override {
    const ChunkSums found(call, path_, call.input(0), true);
    const Tensor channels = call.input(1);
    require(channels.shape == Sizes{2, found.channels}, "the input does not have as many channels as the norm");
    const float *scale = channels.as<float>(), *shift = scale + found.channels;
    require(found.channels && found.channels % groups_ == 0, "the groups do not divide the channels");
    float *gains = call.output(0, found.result_shape), *offsets = call.output(1, found.result_shape);
    const int64_t width = found.channels / groups_;
    for (int64_t image = 0; image < found.images; image++) {
      for (int64_t first = 0; first < found.channels; first += width) {
        const auto [mean, variance] = of_group(found, image, {first, first + width});
        const double inverse = 1 / std::sqrt(variance + epsilon_);
        for (int64_t channel = first; channel < first + width; channel++) {
          *gains = static_cast<float>(inverse * scale[channel]);
          *offsets++ = static_cast<float>(shift[channel] - mean * *gains++);
        }
      }
    }
  }

 private:
  static std::pair<double, double> of_group(const ChunkSums& found, int64_t image, Range channels) {
    const int64_t start = image * found.chunks;
    const double origin = found.chunks ? found.first_row(start)[channels.first] : 0;
    double sum = 0, squares = 0;
    for (int64_t number = start; number < start + found.chunks; number++) {
      const float *first = found.first_row(number), *own = found.sums(number), *own_squares = found.squares(number);
      const auto rows = static_cast<double>(found.rows_of(number));
      for (int64_t channel = channels.first; channel < channels.end; channel++) {
        const double shift = first[channel] - origin;
        sum += own[channel] + rows * shift;
        squares += own_squares[channel] + shift * (2 * own[channel] + rows * shift);
      }
    }
    const auto count = static_cast<double>(found.positions * channels.size());
    const double mean = sum / count, variance = squares / count - mean * mean;
    return {origin + mean, variance < 0 ? 0 : variance};
  }

  const Path& path_ = choose_path();
  const int64_t groups_;
  const float epsilon_;
};

class RowNorm : public Kernel {
 public:
  explicit RowNorm(const Attributes& attributes)
      : kind_(static_cast<Norm>(attributes.integer("norm", 1, static_cast<int64_t>(Norm::kRms)))),
        epsilon_(attributes.number("epsilon")) {}

  void run(const Call& call) const override {
    const Tensor input = call.input(0), channels = call.input(1);
    const int64_t width = input.shape.empty() ? 0 : input.shape.back();
    require(width && channels.shape == Sizes{2, width}, "the input does not have as many channels as the norm");
    const float* scale = channels.as<float>();
    const Preparation how{Precision::kFp32, width, kind_, epsilon_, scale, scale + width, nullptr, nullptr};
    float* result = call.output(0, input.shape);
    call.share(input.size / width, static_cast<double>(input.size),
               [&](int64_t row) { path_.normalise(how, input.as<float>() + row * width, result + row * width); });
  }

 private:
  const Path& path_ = choose_path();
  const Norm kind_;
  const float epsilon_;
};

}  // namespace

Kernel* make_means(const Attributes& attributes, Precision) { return new Means(attributes); }
Kernel* make_moments(const Attributes& attributes, Precision) { return new Moments(attributes); }
Kernel* make_norm(const Attributes& attributes, Precision) { return new RowNorm(attributes); }

}  // namespace modelport
