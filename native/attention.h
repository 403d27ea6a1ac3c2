// What the operators of attention share: their operands, their masks and the room that a packed head takes.
#pragma once

#include "call.h"
#include "path.h"

namespace modelport {

constexpr float kHidden = -1e30f;  // Masks add minus infinity, or the lowest float.
constexpr int64_t kLargestHead = 1 << 14;

// [batch, length, channels], of which the heads take those from `first`. So one tensor can hold all three operands.
struct Operand {
  const float* first;
  int64_t length, stride;

  const float* at(int64_t sequence, int64_t row, int64_t channel) const {
    return first + (sequence * length + row) * stride + channel;
  }
};

// [batch, heads, queries, keys], in which each of the first three sizes may be 1.
struct Bias {
  const float* first = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  const float* at(int64_t sequence, int64_t head, int64_t row) const {
    return first ? first + sequence * batch_stride + head * head_stride + row * row_stride : nullptr;
  }
};

Operand read_operand(const Tensor& tensor, int64_t batch, int64_t offset, int64_t channels);
// A scalar stands for none.
Bias read_bias(const Tensor& bias, const Sizes& scores);

// Padding and causal masks hide the last keys. A row that sees none at all needs them all, to come out as it would.
int64_t count_seen(const float* bias, int64_t stride, int64_t rows, int64_t keys);

int64_t packed_bytes(Precision precision, int64_t keys, int64_t size, int64_t value_size);
PackedHead lay_out_head(Precision precision, int64_t keys, int64_t size, int64_t value_size, uint8_t* memory);

}  // namespace modelport
