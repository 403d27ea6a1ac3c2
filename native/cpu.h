// The instruction sets that this processor, and its operating system, can run.
#pragma once

namespace modelport {

struct Features {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, neon_dot, i8mm;
};

Features read_features();

}  // namespace modelport
