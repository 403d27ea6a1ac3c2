// A path is the arithmetic of all the operators, compiled for one instruction set. The operators check their inputs and
// share out the work; a path is handed plain pointers and sizes, and trusts them.
#pragma once

#include <cstdint>

namespace modelport {

constexpr int64_t kLine = 64;

// Weights are packed alike for every path: [panels, steps, kPanel columns, 4 bytes]. The four bytes are one column's
// weights for one, two or four neighbouring inputs, by the precision, so a step of a panel is one cache line.
constexpr int64_t kPanel = 16;
constexpr int64_t kBlockSteps = 4;      // The steps come in whole blocks.
constexpr int64_t kStrip = 4 * kPanel;  // The most columns that are multiplied before the epilogue runs.
constexpr int64_t kRowPadding = 64;     // Rows in working memory have room for a multiple of this many numbers.

// kInt8Blocks is for x86 without VNNI, which sums products of bytes in 16 bits. In each block, a column's weights for
// the first two and the last two inputs of every step are two sets of eight. Each set has a multiplier of its own, and
// neither its positive nor its negative weights add up to more than 128. So a set's sum always fits in 16 bits, and
// is widened once where it would be widened four times.
//
// kInt8Groups and kInt4Groups store weights for rows in int16. Each group of a column's inputs has a multiplier, a byte
// with a sign. A line holds two or four steps, as fields of its 16-bit numbers.
enum class Precision { kFp32, kBf16, kInt16, kInt8, kInt8Blocks, kInt8Groups, kInt4Groups };
constexpr int64_t kGroupInputs = 32;
enum class Norm { kNone, kLayer, kRms };
enum class Activation { kNone, kGelu, kSwish };

// These have internal linkage, or the linker might keep the copy that was compiled for AVX-512.
namespace {
constexpr int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }
constexpr int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }
constexpr int64_t most(int64_t one, int64_t other) { return one > other ? one : other; }
constexpr bool is_int8(Precision precision) {
  return precision == Precision::kInt8 || precision == Precision::kInt8Blocks;
}
constexpr bool is_float(Precision precision) { return precision <= Precision::kBf16; }
constexpr bool has_groups(Precision precision) { return precision >= Precision::kInt8Groups; }
constexpr Precision for_rows(Precision precision) { return has_groups(precision) ? Precision::kInt16 : precision; }
constexpr int64_t steps_in_line(Precision precision) {
  return precision == Precision::kInt4Groups ? 4 : precision == Precision::kInt8Groups ? 2 : 1;
}
constexpr int64_t item_bytes(Precision precision) {
  return precision == Precision::kFp32 ? 4 : is_int8(precision) ? 1 : 2;
}
constexpr int64_t count_steps(int64_t inputs, Precision precision) {
  return round_up(divide_up(inputs * item_bytes(precision), 4), has_groups(precision) ? kGroupInputs / 2 : kBlockSteps);
}
// So many steps of a patch lie together in memory, so a pixel's channels are padded to fill them.
constexpr int steps_in_run(Precision precision) { return precision == Precision::kFp32 ? 1 : 2; }
// An odd number of cache lines, so that the rows of a tile do not compete for the same places in the cache.
constexpr int64_t row_bytes(int64_t inputs, Precision precision) {
  return (round_up(inputs, kRowPadding) * item_bytes(precision)) | kLine;
}
}  // namespace

// A quantized row stands for low + scale * its integers.
struct RowScale {
  float scale, low;
};

// How a row of floats is made ready to be multiplied.
struct Preparation {
  Precision precision;
  int64_t inputs;
  Norm norm;
  float epsilon;
  const float *norm_scale, *norm_shift;
  const float *gain, *offset;  // They even out the channels, in int8 only.
};

// Rows of floats, and where their integers and scales go. Each result has room for whole vectors.
struct RowBlock {
  const float* first;
  int64_t rows, stride;
  uint8_t* result;
  int64_t result_stride;
  RowScale* scales;
};

// Sums, which are floats or 32-bit integers by the precision, of `rows` by `panels` * kPanel.
struct Multiplication {
  Precision precision;
  const uint8_t* left;
  int64_t rows, left_stride;  // In bytes.
  const uint8_t* weights;
  const uint8_t* multipliers;
  int64_t panels, panel_steps, steps;  // Only the first `steps` of each panel are read.
  void* sums;
  int64_t sums_stride;
  int64_t next_weights = 0;     // Where those of the next call begin, in bytes from these, if they do not follow them.
  bool stays_in_cache = false;  // The weights do, so they need not be fetched ahead.
};

// What follows a GEMM's sums: scales, bias, the activation, a gate, the residual and last the clipping.
struct Epilogue {
  Precision precision;
  Activation activation;
  float slope, cubic;  // kSwish is x * sigmoid(x * (slope + cubic * x * x)).
  float low, high;
};

// The sums of a strip, kStrip apart, and for each of its columns the weights' scale, their total and the bias.
struct Strip {
  const void* sums;
  const float *column_scales, *totals, *bias;
};

// Where a strip's rows go. Row r is row `places[r]` of the result, and row `places[r] % residual_rows` of the residual.
struct Destination {
  float* result;
  const float* residual;
  const int64_t* places;
  int64_t rows, columns, stride, residual_rows;
};

// One head's keys and values, packed as weights.
struct PackedHead {
  Precision precision;
  int64_t length, size, value_size;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
};

// At most kQueryRows queries of one head, which attend to the first `keys` keys.
constexpr int64_t kQueryRows = 24;
struct Queries {
  const float* first;
  int64_t rows, stride, keys;
  float scale;
  const float* bias;  // Null, or a number for each key.
  int64_t bias_stride;
  bool is_guarded;  // Weights that are NaN, as those of a fully masked row are, become zeros.
  float* result;
  int64_t result_stride;
};

// One head's keys and values where they lie in a KV cache.
struct CachedHead {
  const void *keys, *values;
  int64_t size, value_size;
  bool is_fp16;
};

// Of a page of a KV cache. It is a multiple of every path's lanes.
constexpr int64_t kPagePositions = 32;

// A row's highest score, and the sum of its numerators and of their squares.
struct Softmax {
  float top, sum, squares;
};

// Rotary positions: channel k of the first `count` is turned together with channel k + count / 2.
struct Angles {
  const float *cosines, *sines;
  int64_t count;
};

// A complex transform of `points`, which are the product of the `radices`. An even length takes half as many points.
constexpr int64_t kLargestRadix = 31;
struct FourierPlan {
  int64_t length, points, bins, hop;
  bool is_power;
  const int64_t* radices;
  const float *cosines, *sines;  // Of -2 pi k / length.
};

struct Bounds {
  float low, high;
};

// Each run of row r's steps lies at one of the `offsets` from `starts[r]`. Its result is `places[r]` floats from the
// first.
struct Patches {
  const uint8_t* const* starts;
  const int64_t* places;
  const RowScale* scales;
  int64_t rows;
  const int32_t* offsets;
  int64_t runs;
  const void* next;  // What the next call will read first.
  int64_t next_bytes;
};

struct Convolving {
  Precision precision;
  Patches patches;
  const uint8_t *weights, *multipliers;
  int64_t panel_steps, columns;
  Strip strip;  // With no sums, which stay in registers.
  Bounds bounds;
  bool clips;
  float* result;
};

// A chain has one value, which each step changes. Those before kSave also take an operand. Bundles hold these numbers.
// clang-format off
enum class Operation : int32_t {
  kLoad, kAdd, kSubtract, kSubtractFrom, kMultiply, kDivide, kDivideInto, kMin, kMax, kPrelu,
  kGreater, kGreaterOrEqual,  // 1 or 0.
  kKeepIf, kKeepUnless,       // The value or 0, by whether the operand is not 0.
  kSave, kAffine, kClip, kAbs, kLeakyRelu,
  kHardSwish,  // x * clip(first * x + second, 0, 1)
  kSwish, kGelu, kSigmoid, kTanh, kExp, kLog, kSqrt, kErf, kSoftplus, kElu, kSin, kCos, kEnd
};
// clang-format on
constexpr int32_t kRegisters = 8, kMostOperands = 12;

namespace {
constexpr bool takes_operand(Operation operation) { return operation < Operation::kSave; }
}  // namespace

// The `operand` is a register's number, or kRegisters more than a stream's.
struct Step {
  Operation operation;
  int32_t operand;
  float first, second;
};

struct Stream {
  const float* first;
  int64_t stride;    // From row to row.
  bool is_repeated;  // It has one number for each row.
};

struct ChainBlock {
  const Step* steps;
  int64_t count;
  const Stream* streams;
  float* result;
  int64_t stride, rows, columns;
  bool is_rough;  // Its activations may err by 1e-4, beside a layer that rounds more than that.
};

// A few taps along one line of a window, over the pixels that a sweep's positions read. Bit k of `inside` says that
// pixel k lies in the image. `offset` is that of pixel 0, and `weights` that of the first tap.
struct Span {
  int64_t offset, weights;
  uint32_t inside;
};

// Up to kSweepPositions along a line, for some `columns` of all the `channels`. With no weights, it takes the largest.
constexpr int64_t kSweepPositions = 8;
struct Sweep {
  const float* image;
  int64_t pixel_stride;
  const Span* spans;
  int64_t count, taps, stride;
  const float *weights, *bias;
  Bounds bounds;
  float* result;
  int64_t positions, columns, channels;
};

// The offsets of two lines or pixels, and the share of the second.
struct Between {
  int64_t first, second;
  float share;
};

struct Resampling {
  const float* image;
  Between line;
  const Between* places;
  int64_t positions, channels;
  float* result;
};

// Of each column's values and of their squares. If it `is_centred`, the first row is taken off every row.
struct ColumnSums {
  const float* first;
  int64_t rows, columns, stride;
  bool is_centred;
  float *sums, *squares;
};

// A GRU that resets its state before multiplying it takes two passes. The first leaves its update gate in `memory`, and
// the state to multiply in `result`.
enum class Cell { kLstm, kGru, kGruBeforeReset, kGruAfterReset };

// Some columns of one sequence's step.
struct Gates {
  Cell cell;
  Precision precision;
  Strip strips[4];
  RowScale scale;
  const float* inputs;
  int64_t gate_stride;
  const float* before;
  float *after, *memory, *result;
  int64_t columns;
};

// Winograd's method makes a square of results from as many points as it reads pixels.
constexpr int64_t kSquare = 4, kPoints = 36;

// One square's sums, `stride` apart from point to point, with the scale of each point's row and its columns' scales.
struct PointSums {
  const uint32_t* first;
  int64_t stride;
  const RowScale* scales;
  const float* column_scales;
  int64_t column_scales_stride;
};

// Where a square's results go. One at an edge has fewer lines, or a lesser width.
struct Square {
  float* first;
  int64_t lines, width, columns, line_stride, pixel_stride;
};

struct Path {
  int64_t lanes, tile_rows, tile_panels;  // A tile is the sums that its registers hold.
  // `work` has room for a padded row of floats. `normed` may be null.
  RowScale (*prepare)(const Preparation&, const float* row, float* normed, float* work, uint8_t* prepared);
  void (*multiply)(const Multiplication&);
  // With a `gated` strip, the first strip's activation is multiplied by it.
  void (*apply_epilogue)(const Epilogue&, const Strip&, const Strip* gated, const RowScale*, const Destination&);
  void (*pack_head)(const PackedHead&, const float* keys, int64_t key_stride, const float* values,
                    int64_t value_stride);
  void (*attend)(const PackedHead&, const Queries&);
  // Up to `lanes` frames, which become columns of `result`.
  void (*transform)(const FourierPlan&, const float* signal, const float* window, int64_t frames, float* result,
                    int64_t stride);
  void (*normalise)(const Preparation&, const float* row, float* result);
  void (*round_rows)(const Preparation&, const RowBlock&);
  // The band and its result have room for kRowPadding more numbers, and the band is overwritten.
  RowScale (*round_band)(const Preparation&, float* band, int64_t size, int64_t taps, uint8_t* result);
  void (*convolve)(const Convolving&);
  void (*run_chain)(const ChainBlock&);
  void (*sweep)(const Sweep&);
  void (*resample)(const Resampling&);
  void (*sum_columns)(const ColumnSums&);
  void (*apply_gates)(const Gates&);
  // The channels fill whole vectors.
  void (*spread_square)(const float* corner, int64_t line_stride, int64_t channels, float* points, int64_t stride);
  void (*gather_square)(const PointSums&, const float* bias, Bounds, const Square&);
  void (*multiply_groups)(const Multiplication&);
  // The queries, and their results, follow each other. Each result is yet to be divided by its softmax's sum.
  void (*attend_cached)(const CachedHead&, const Queries&, Softmax* found);
  // The same, where the keys fill one page after another.
  void (*attend_paged)(const CachedHead* pages, const Queries&, Softmax* found);
  void (*rotate)(const float* row, int64_t size, const Angles&, float* result);
  void (*narrow_row)(const float* row, int64_t size, uint16_t* result);
  void (*widen_row)(const uint16_t* row, int64_t size, float* result);
};

// The fastest that this CPU runs, unless MODELPORT_KERNELS names another.
const Path& choose_path();

}  // namespace modelport
