// A path is the arithmetic of all the operators, compiled for one instruction set. The operators check their inputs and
// share out the work; a path is handed plain pointers and sizes, and trusts them.
#pragma once

#include <cstdint>

namespace modelport {

constexpr int64_t kLine = 64;

// Weights are packed alike for every path: [panels, steps, kPanel columns, 4 bytes]. The four bytes are one column's
// weights for one, two or four neighbouring inputs, by the precision, so a step of a panel is one cache line.
constexpr int64_t kPanel = 16;
constexpr int64_t kBlockSteps = 4;  // The steps come in whole blocks.
constexpr int64_t kTileRows = 6;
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
  int64_t next_weights = 0;  // Where those of the next call begin, in bytes from these, if they do not follow them.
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
constexpr int64_t kQueryRows = 4 * kTileRows;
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

// The pixels under a window that lie inside the image, and the number of the tap that each is under.
struct Taps {
  const float* const* pixels;
  const int64_t* numbers;
  int64_t count, channels;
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

struct Path {
  int64_t lanes, tile_panels;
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
  void (*pool)(const Taps&, float* result);
  void (*filter)(const Taps&, const float* weights, const float* bias, const Epilogue&, float* result);
  // A null pixel lies outside the image. The results' pixels are kStrip apart.
  void (*spread_square)(const float* const* pixels, int64_t channels, float* points, int64_t stride);
  void (*gather_square)(const PointSums&, int64_t columns, float* pixels);
  void (*multiply_groups)(const Multiplication&);
  // The queries, and their results, follow each other. Each result is yet to be divided by its softmax's sum.
  void (*attend_cached)(const CachedHead&, const Queries&, Softmax* found);
  void (*rotate)(const float* row, int64_t size, const Angles&, float* result);
  void (*narrow_row)(const float* row, int64_t size, uint16_t* result);
  void (*widen_row)(const uint16_t* row, int64_t size, float* result);
};

// The fastest that this CPU runs, unless MODELPORT_KERNELS names another.
const Path& choose_path();

}  // namespace modelport
