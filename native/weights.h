// Packed weights, as every operator with a matrix product takes them.
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

// They come in parts of equally many columns: one for each group, gate or point.
struct Weights {
  Precision precision;
  int64_t parts, panels, steps;
  const uint8_t *packed, *multipliers;
  const float* columns;   // [scales, totals and bias; parts; padded outputs]
  const float* channels;  // [a norm's scale and shift, int8's gain and offset; channels]

  // A panel is counted through all the parts.
  const uint8_t* at(int64_t panel) const { return packed + panel * steps / steps_in_line(precision) * kLine; }
  const uint8_t* multipliers_at(int64_t panel) const {
    const int64_t in_column = has_groups(precision) ? 2 * steps / kGroupInputs : steps / kBlockSteps * 2;
    return multipliers ? multipliers + panel * in_column * kPanel : nullptr;
  }
  Strip strip(const void* sums, int64_t panel) const {
    const float* first = columns + panel * kPanel;
    return {sums, first, first + parts * panels * kPanel, first + 2 * parts * panels * kPanel};
  }
  // Of one row times one panel, in vector operations.
  double cost() const { return static_cast<double>(2 * steps + 8); }
};

struct WeightsShape {
  int64_t parts, taps, channels, outputs;
};

// They are inputs 1 to 3 of every operator, and their multipliers, if they have any, are input `multipliers`.
Weights read_weights(const Call& call, Precision precision, const WeightsShape& shape, size_t multipliers);

}  // namespace modelport
