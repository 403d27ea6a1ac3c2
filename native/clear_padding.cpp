// The operator ClearPadding, which gives an output a stated value at the positions that were not computed.
#include <algorithm>

#include "operators.h"
#include "padding.h"

namespace modelport {
namespace {

class ClearPadding : public Kernel {
 public:
  // Zeros. Where each position has one score, the padding gets its sequence's lowest, so that it is never chosen.
  void run(const Call& call) const override {
    const Tensor input = call.input(0);
    require(input.shape.size() >= 2, "the input must have a batch and a length");
    const int64_t batch = input.shape[0], length = input.shape[1];
    const Sizes lengths = live_lengths(call.input(1, Element::kInt64), batch, length);
    float* result = call.output(0, input.shape);
    if (!input.size) return;
    const int64_t whole = input.size / batch;
    call.share(batch, static_cast<double>(input.size) / 8, [&](int64_t sequence) {
      const float* first = input.as<float>() + sequence * whole;
      const int64_t live = lengths[static_cast<size_t>(sequence)] * (whole / length);
      const float fill = input.shape.size() == 2 ? *std::min_element(first, first + live) : 0;
      std::fill_n(std::copy_n(first, live, result + sequence * whole), whole - live, fill);
    });
  }
};

}  // namespace

Kernel* make_clear_padding(const Attributes&, Precision) { return new ClearPadding; }

}  // namespace modelport
