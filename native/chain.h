// A chain of elementwise operators, which runs in the cache: by itself, or before or after a layer.
//
// It has one part, or several whose results lie side by side along the last axis. Its operands are broadcast as in
// ONNX.
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

class Chain {
 public:
  // The attribute NAME_steps has four numbers for each step: its operation; its operand, which is a tensor's number or
  // else -1 minus a register's; and the first and the count of that tensor's channels, with 0 for all. NAME_numbers has
  // two for each.
  Chain(const Attributes& attributes, const std::string& name, Precision beside = Precision::kFp32);
  // What this epilogue computes from tensor 0, with tensor 1 as its residual if it has one.
  Chain(const Epilogue& epilogue, bool has_residual);
  // It gives tensor 0 as it is.
  Chain() : parts_{{{{Operation::kLoad, kRegisters, 0, 0}}, {{0, 0, 0}}}} {}

  // If the chain begins by clipping tensor 0, and reads it no more, it leaves that to its caller.
  Bounds take_clipping();
  // Whether each result depends on no other place of tensor 0 than its own.
  bool can_run_in_place() const;

 private:
  friend class BoundChain;
  struct Operand {
    int64_t tensor, first, count;
  };
  struct Part {
    std::vector<Step> steps;
    std::vector<Operand> operands;
    bool is_rough = false;
  };

  void read(const Sizes& steps, const std::vector<float>& numbers);

  std::vector<Part> parts_;
};

// Floats that lie in rows.
struct Rows {
  const float* first;
  int64_t stride;
};

// A chain with its tensors for one call. Its result is taken as rows of its last axis.
class BoundChain {
 public:
  BoundChain(const Chain& chain, const std::vector<Tensor>& tensors);

  const Sizes& shape() const { return shape_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  double cost() const { return cost_; }  // For each row, in vector operations.
  // Where the result already lies, if the chain only reads a tensor or some of its channels. Otherwise it is null.
  Rows in_place() const;

  // From this row on, to be fetched ahead. The stride is 0 unless its rows are evenly spaced.
  Rows first_operand(int64_t row) const;

  // Tensor 0 is now here, with the shape that it had.
  void move_first(const float* data);
  // `target` is where the first of these rows and columns goes. It may be where tensor 0 has them.
  void run(const Path& path, Range rows, Range columns, float* target, int64_t stride) const;
  // All of it, as the call's first output.
  void run_whole(const Call& call, const Path& path) const;

 private:
  static constexpr size_t kMostAxes = 8;
  struct Operand {
    const float* data;
    int64_t tensor, first;
    bool is_repeated;            // Along the columns.
    int64_t strides[kMostAxes];  // For each of the part's axes.
  };
  struct Part {
    const Chain::Part* code;
    Range columns;
    size_t axes;
    int64_t sizes[kMostAxes];  // Of the rows, innermost first. Axes that all operands step through alike are merged.
    Operand operands[kMostOperands];
  };

  Sizes bind(const Chain::Part& code, const std::vector<Tensor>& tensors);
  static void run_part(const Path& path, const Part& part, Range rows, Range columns, float* target, int64_t stride);

  std::vector<Part> parts_;
  Sizes shape_;
  int64_t rows_ = 1, columns_ = 0;
  double cost_ = 0;
};

// A layer's result, and the chain that follows it. The layer writes a block, and then lets the chain run on it.
class ChainedResult {
 public:
  // `tensors` are the chain's, but for the first, which the result takes the place of.
  ChainedResult(const Call& call, const Path& path, const Chain& chain, std::vector<Tensor> tensors,
                const Sizes& shape);

  float* data() const { return data_; }
  double cost() const { return is_pending_ ? bound_.cost() : 0; }
  void finish(Range rows, Range columns) const;
  // After the last block.
  void close() const;

 private:
  const Call& call_;
  const Path& path_;
  BoundChain bound_;
  // Where the chain's operands stretch the result, it cannot run in place, and runs at the end.
  bool is_stretched_, is_pending_;
  std::vector<float> apart_;
  float* data_;
};

}  // namespace modelport
