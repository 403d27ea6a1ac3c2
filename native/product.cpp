// The operators Product (a GEMM) and Convolution, which check their operands and describe them as a Layer.
#include <algorithm>
#include <cstring>

#include "layer.h"
#include "operators.h"
#include "padding.h"

namespace modelport {
namespace {

enum Input : size_t { kInput, kWeights, kColumns, kChannels, kResidual, kMask, kMultipliers };

// All but the rows. `layer` must have its precision, its inputs and its outputs.
void read_constants(const Call& call, int64_t parts, Layer& layer) {
  Preparation& preparation = layer.preparation;
  const int64_t inputs = preparation.inputs;
  layer.weights = read_weights(call, layer.weights.precision, {parts, 1, inputs, layer.outputs}, kMultipliers);
  preparation.norm_scale = layer.weights.channels;
  preparation.norm_shift = preparation.norm_scale + inputs;
  preparation.gain = preparation.norm_shift + inputs;
  preparation.offset = preparation.gain + inputs;
}

// A scalar stands for none. Any other has the result's last axes, and is repeated along the rest.
void read_residual(const Call& call, const Sizes& result, Layer& layer) {
  const Tensor residual = call.input(kResidual);
  const Sizes& shape = residual.shape;
  if (shape.empty()) {
    require(*residual.as<float>() == 0, "a scalar residual must be zero");
    return;
  }
  const auto first = std::find_if(shape.begin(), shape.end() - 1, [](int64_t size) { return size != 1; });
  const bool fits =
      shape.size() <= result.size() && std::equal(first, shape.end(), result.end() - (shape.end() - first));
  require(fits, "the residual does not have the shape of the result");
  layer.residual = residual.as<float>();
  layer.residual_rows = residual.size / result.back();
}

class Product : public Kernel {
 public:
  Product(const Attributes& attributes, Precision precision) {
    layer_.weights.precision = precision;
    layer_.preparation.precision = for_rows(precision);
    layer_.preparation.norm = static_cast<Norm>(attributes.integer("norm", 0, static_cast<int64_t>(Norm::kRms)));
    layer_.preparation.epsilon = attributes.number("epsilon");
    layer_.epilogue = read_epilogue(attributes, precision);
    layer_.outputs = attributes.integer("outputs", 1);
    layer_.groups = 1;
    layer_.is_gated = attributes.integer("gated", 0, 1);
  }

  void run(const Call& call) const override {
    const Tensor input = call.input(kInput), mask = call.input(kMask, Element::kInt64);
    require(!input.shape.empty(), "the input is a scalar");
    require(mask.shape.empty() || input.shape.size() == 3, "with a mask, the input must have three axes");
    Layer layer = layer_;
    layer.preparation.inputs = input.shape.back();
    read_constants(call, layer.is_gated ? 2 : 1, layer);
    Sizes shape = input.shape;
    shape.back() = layer.outputs;
    read_residual(call, shape, layer);
    const Sizes lengths = mask.shape.empty() ? Sizes{} : live_lengths(mask, shape[0], shape[1]);

    layer.input = input.as<float>();
    layer.rows = input.size / input.shape.back();
    layer.result = call.output(0, shape);
    if (call.has_output(1)) {
      require(layer.preparation.norm != Norm::kNone, "the second output needs a norm");
      layer.normed = call.output(1, input.shape);
    }
    Sizes live;
    if (std::any_of(lengths.begin(), lengths.end(), [&](int64_t length) { return length < shape[1]; })) {
      live = clear_padding(call, layer, lengths, shape[1]);
      layer.live = live.data();
      layer.rows = static_cast<int64_t>(live.size());
    }
    run_layer(call, path_, layer);
  }

 private:
  // Returns the rows that are left to compute.
  static Sizes clear_padding(const Call& call, const Layer& layer, const Sizes& lengths, int64_t length) {
    const auto batch = static_cast<int64_t>(lengths.size());
    call.share(batch, static_cast<double>(layer.rows * layer.outputs) / 8, [&](int64_t sequence) {
      const int64_t live = lengths[static_cast<size_t>(sequence)];
      auto clear = [&](float* rows, int64_t width) {
        std::memset(rows + (sequence * length + live) * width, 0, static_cast<size_t>((length - live) * width) * 4);
      };
      clear(layer.result, layer.outputs);
      if (layer.normed) clear(layer.normed, layer.preparation.inputs);
    });
    Sizes rows;
    for (int64_t sequence = 0; sequence < batch; sequence++) {
      for (int64_t row = 0; row < lengths[static_cast<size_t>(sequence)]; row++)
        rows.push_back(sequence * length + row);
    }
    return rows;
  }

  const Path& path_ = choose_path();
  Layer layer_{};
};

class Convolution : public Kernel {
 public:
  Convolution(const Attributes& attributes, Precision precision) : window_(attributes) {
    layer_.weights.precision = layer_.preparation.precision = precision;
    layer_.epilogue = read_epilogue(attributes, precision);
    layer_.outputs = attributes.integer("outputs", 1);
    layer_.groups = attributes.integer("groups", 1);
  }

  void run(const Call& call) const override {
    require(call.input(kMask, Element::kInt64).shape.empty(), "a convolution takes no mask");
    const Tensor input = call.input(kInput);
    const Sliding sliding(window_, input.shape);
    Layer layer = layer_;
    require(sliding.channels() % layer.groups == 0, "the groups do not divide the channels");
    const int64_t taps = window_.taps[0] * window_.taps[1];
    layer.preparation.inputs = taps * (sliding.channels() / layer.groups);
    read_constants(call, layer.groups, layer);
    const Sizes shape = sliding.result_shape(layer.groups * layer.outputs);
    read_residual(call, shape, layer);

    layer.result = call.output(0, shape);
    layer.input = input.as<float>();
    layer.sliding = &sliding;
    layer.rows = sliding.positions();
    run_layer(call, path_, layer);
  }

 private:
  const Path& path_ = choose_path();
  Window window_;
  Layer layer_{};
};

}  // namespace

Epilogue read_epilogue(const Attributes& attributes, Precision precision) {
  const int64_t activation = attributes.integer("activation", 0, static_cast<int64_t>(Activation::kSwish));
  return {for_rows(precision),        static_cast<Activation>(activation),
          attributes.number("slope"), attributes.number("cubic"),
          attributes.number("low"),   attributes.number("high")};
}

Kernel* make_product(const Attributes& attributes, Precision precision) { return new Product(attributes, precision); }

Kernel* make_convolution(const Attributes& attributes, Precision precision) {
  return new Convolution(attributes, precision);
}

}  // namespace modelport
