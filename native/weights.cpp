#include "weights.h"

#include "operators.h"

namespace modelport {

Weights read_weights(const Call& call, Precision precision, const WeightsShape& shape, size_t multipliers) {
  const Tensor packed = call.input(1, weight_type(precision)), columns = call.input(2), channels = call.input(3);
  require(shape.channels && channels.shape == Sizes{4, shape.channels},
          "the input does not have as many channels as the weights");
  const int64_t parts = shape.parts, panels = divide_up(shape.outputs, kPanel);
  const int64_t steps = count_steps(shape.taps * shape.channels, precision), lines = steps / steps_in_line(precision);
  require(packed.shape == Sizes{parts, panels, lines, kPanel, 4 / item_bytes(precision)}, "the weights are misshapen");
  require(columns.shape == Sizes{3, parts, panels * kPanel}, "the columns' scales are misshapen");
  Weights weights{precision,           parts, panels, steps, packed.as<uint8_t>(), nullptr, columns.as<float>(),
                  channels.as<float>()};
  if (precision == Precision::kInt8Blocks || has_groups(precision)) {
    const Tensor given = call.input(multipliers, has_groups(precision) ? Element::kInt8 : Element::kUint8);
    const Sizes expected = has_groups(precision) ? Sizes{parts, panels, 2 * steps / kGroupInputs, kPanel}
                                                 : Sizes{parts, panels, steps / kBlockSteps, kPanel, 2};
    require(given.shape == expected, "the multipliers are misshapen");
    weights.multipliers = given.as<uint8_t>();
  }
  return weights;
}

}  // namespace modelport
