// Prints one core's int8 multiply-adds a second, with nothing to load, widen or store.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "../native/vector/lanes.h"

int main() {
  using namespace modelport;
  constexpr int kChains = 12, kTurns = 1 << 20;
  double best = 0;
  for (int round = 0; round < 100; round++) {
    const auto start = std::chrono::steady_clock::now();
    Words sums[kChains], inputs{}, weights{};
    UNROLL for (int chain = 0; chain < kChains; chain++) sums[chain] = Words{};
    pin(weights);  // Or the compiler knows that every product is zero, and leaves them out.
    for (int turn = 0; turn < kTurns; turn++) {
      UNROLL for (int chain = 0; chain < kChains; chain++) {
        Words sum = sums[chain];
        pin(inputs);
#if defined(WITH_VNNI) || defined(WITH_NEON_DOT)
        sum = dot_int8(sum, inputs, weights);
#else
        sum = Words(Halves(sum) + pair_sums(inputs, weights));
#endif
        pin(sum);
        sums[chain] = sum;
      }
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, 4.0 * kLanes * kChains * kTurns / took.count());
  }
  std::printf("%f\n", best);
}
