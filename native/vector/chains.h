// Run a chain, one step at a time, on a piece that is small enough to stay in the first-level cache.
#pragma once

#include "activations.h"

namespace modelport {
namespace {

constexpr int64_t kPieceFloats = 1024;

// `count` vectors, evenly spaced in each of the three, of which so many `lanes` are in use.
struct Line {
  const float *x, *y;
  float* result;
  int64_t x_stride, y_stride, result_stride, count, lanes;
};

// A long function is a chain of dependent instructions, so several are computed side by side.
template <typename Function>
INLINE void along(const Line& given, Function function) {
  constexpr int kSideBySide = 4;
  const Line line = given;
  int64_t x = 0, y = 0, result = 0, left = line.count;
  for (; left >= kSideBySide && line.lanes == kLanes; left -= kSideBySide) {
    Floats values[kSideBySide];
    UNROLL for (int at = 0; at < kSideBySide; at++, x += line.x_stride, y += line.y_stride) {
      values[at] = function(load(line.x + x), load(line.y + y));
    }
    UNROLL for (int at = 0; at < kSideBySide; at++, result += line.result_stride)
        store(line.result + result, values[at]);
  }
  for (; left; left--, x += line.x_stride, y += line.y_stride, result += line.result_stride) {
    const Floats value = function(load_some(line.x + x, line.lanes), load_some(line.y + y, line.lanes));
    store_some(line.result + result, line.lanes, value);
  }
}

// These are long, and seldom met, so they are compiled once.
[[gnu::noinline]] Floats take_rare_step(const Step& step, Floats x) {
  switch (step.operation) {
    case Operation::kExp:
      return exponential(x);
    case Operation::kLog:
      return logarithm(x);
    case Operation::kSqrt:
      return square_root(x);
    case Operation::kErf:
      return error_function(x);
    case Operation::kSoftplus:
      return softplus(x);
    case Operation::kElu:
      return x < 0 ? step.first * exponential_less_one(x) : x;
    default:
      return sine(x, step.operation == Operation::kCos);
  }
}

[[gnu::noinline]] void take_step(const Step& step, const Line& line, bool is_rough) {
  using F = Floats;
  const float first = step.first, second = step.second, power = -kLog2E * first;
  const F zero{}, one = all(1);
  switch (step.operation) {
    case Operation::kLoad:
      return along(line, [](F, F y) { return y; });
    case Operation::kAdd:
      return along(line, [](F x, F y) { return x + y; });
    case Operation::kSubtract:
      return along(line, [](F x, F y) { return x - y; });
    case Operation::kSubtractFrom:
      return along(line, [](F x, F y) { return y - x; });
    case Operation::kMultiply:
      return along(line, [](F x, F y) { return x * y; });
    case Operation::kDivide:
      return along(line, [](F x, F y) { return x / y; });
    case Operation::kDivideInto:
      return along(line, [](F x, F y) { return y / x; });
    case Operation::kMin:
      return along(line, [](F x, F y) { return y == y ? at_most(x, y) : y; });
    case Operation::kMax:
      return along(line, [](F x, F y) { return y == y ? at_least(x, y) : y; });
    case Operation::kPrelu:
      return along(line, [](F x, F y) { return x < 0 ? x * y : x; });
    case Operation::kGreater:
      return along(line, [=](F x, F y) { return x > y ? one : zero; });
    case Operation::kGreaterOrEqual:
      return along(line, [=](F x, F y) { return x >= y ? one : zero; });
    case Operation::kKeepIf:
      return along(line, [=](F x, F y) { return y != 0 ? x : zero; });
    case Operation::kKeepUnless:
      return along(line, [=](F x, F y) { return y != 0 ? zero : x; });
    case Operation::kAffine:
      return along(line, [=](F x, F) { return x * first + second; });
    case Operation::kClip:
      return along(line, [=](F x, F) { return clipped(x, {first, second}); });
    case Operation::kAbs:
      return along(line, [](F x, F) { return magnitude(x); });
    case Operation::kLeakyRelu:
      return along(line, [=](F x, F) { return x < 0 ? x * first : x; });
    case Operation::kHardSwish:
      return along(line, [=](F x, F) { return x * clipped(x * first + second, {0, 1}); });
    case Operation::kSwish:
      if (second == 0 && is_rough) return along(line, [=](F x, F) { return over_one_plus<true>(x, x * power); });
      if (second == 0) return along(line, [=](F x, F) { return over_one_plus(x, x * power); });
      return along(line, [=](F x, F) { return swish<false>(x, first, second); });
    case Operation::kGelu:
      if (is_rough) return along(line, [](F x, F) { return gelu<true>(x); });
      return along(line, [](F x, F) { return gelu<false>(x); });
    case Operation::kSigmoid:
      return along(line, [](F x, F) { return sigmoid(x); });
    case Operation::kTanh:
      return along(line, [](F x, F) { return hyperbolic_tangent(x); });
    default:
      return along(line, [&](F x, F) { return take_rare_step(step, x); });
  }
}

struct Piece {
  int64_t top, left, rows, columns;
  bool is_rough;
};

struct View {
  const float* first;
  int64_t stride;
};

// Rows that follow each other in all three are taken as one. Otherwise the lines run the longer way.
void take_step(const Step& step, View x, View y, float* result, int64_t stride, const Piece& piece) {
  int64_t rows = piece.rows, columns = piece.columns;
  if (x.stride == columns && y.stride == columns && stride == columns) columns *= rows, rows = 1;
  const int64_t vectors = columns / kLanes, done = vectors * kLanes;
  const bool is_along_rows = vectors >= rows;
  for (int64_t row = 0; is_along_rows && row < rows; row++) {
    take_step(step,
              {x.first + row * x.stride, y.first + row * y.stride, result + row * stride, kLanes, kLanes, kLanes,
               vectors, kLanes},
              piece.is_rough);
  }
  for (int64_t at = is_along_rows ? done : 0; at < columns; at += kLanes) {
    take_step(step,
              {x.first + at, y.first + at, result + at, x.stride, y.stride, stride, rows, least(kLanes, columns - at)},
              piece.is_rough);
  }
}

// An operand with one number for each row is written out in `spare`.
View view_of(const Stream& stream, const Piece& piece, float* spare) {
  const float* first = stream.first + piece.top * stream.stride;
  if (!stream.is_repeated) return {first + piece.left, stream.stride};
  for (int64_t row = 0; row < (stream.stride ? piece.rows : 1); row++) {
    const Floats value = all(first[row * stream.stride]);
    for (int64_t at = 0; at < piece.columns; at += kLanes) store(spare + row * piece.columns + at, value);
  }
  return {spare, stream.stride ? piece.columns : 0};
}

// The value stays where it was read until a step changes it. Only the last step writes the result.
void run_piece(const ChainBlock& block, const Piece& piece) {
  alignas(kLine) float memory[kRegisters + 2][kPieceFloats + kPanel];
  float *own = memory[kRegisters], *spare = memory[kRegisters + 1];
  float* result = block.result + piece.top * block.stride + piece.left;
  const Step copy{Operation::kLoad, 0, 0, 0};
  const int64_t columns = piece.columns;
  View x{};
  bool is_written = false;
  for (const Step *step = block.steps, *end = step + block.count; step < end; step++) {
    if (step->operation == Operation::kSave) {
      if (x.first != memory[step->operand]) take_step(copy, x, x, memory[step->operand], columns, piece);
      continue;
    }
    View y = x;
    if (takes_operand(step->operation)) {
      y = step->operand < kRegisters ? View{memory[step->operand], columns}
                                     : view_of(block.streams[step->operand - kRegisters], piece, spare);
    }
    if (step->operation == Operation::kLoad) {
      x = y;
      if (y.first != spare) continue;
    }
    is_written = step + 1 == end;
    float* target = is_written ? result : step[1].operation == Operation::kSave ? memory[step[1].operand] : own;
    take_step(*step, x, y, target, is_written ? block.stride : columns, piece);
    x = {target, columns};
  }
  if (!is_written) take_step(copy, x, x, result, block.stride, piece);
}

void run_chain(const ChainBlock& block) {
  const int64_t width = least(block.columns, kPieceFloats), height = kPieceFloats / width;
  for (int64_t top = 0; top < block.rows; top += height) {
    for (int64_t left = 0; left < block.columns; left += width) {
      run_piece(block,
                {top, left, least(height, block.rows - top), least(width, block.columns - left), block.is_rough});
    }
  }
}

}  // namespace
}  // namespace modelport
