// Rows times packed weights, with all that comes before and after: the work of a product or a convolution, once its
// operands have been checked.
#pragma once

#include "call.h"
#include "path.h"
#include "weights.h"
#include "window.h"

namespace modelport {

// The weights come in parts of `outputs` columns: one for each group, or two if the first gates the second.
struct Layer {
  Weights weights;
  Preparation preparation;
  Epilogue epilogue;
  int64_t outputs, groups;
  bool is_gated;

  const float* input;
  const Sliding* sliding;  // If the rows are its patches.
  const int64_t* live;     // The rows to compute, or null for all.
  int64_t rows;

  const float* residual;
  int64_t residual_rows;
  float *result, *normed;
};

void run_layer(const Call& call, const Path& path, const Layer& layer);

}  // namespace modelport
