#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace modelport {

Features read_features() {
  Features has{};
#if defined(__x86_64__)
  // Older compilers have no names for the two features in this leaf.
  unsigned newest = 0, ignored = 0;
  __get_cpuid_count(7, 1, &newest, &ignored, &ignored, &ignored);
  unsigned basic = 0;
  __get_cpuid(1, &ignored, &ignored, &basic, &ignored);
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic & bit_F16C);
  has.avx_vnni = has.avx2 && (newest & (1u << 4));
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512_vnni && (newest & (1u << 5));
#elif defined(__aarch64__) && defined(__linux__)
  has.neon_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.i8mm = has.neon_dot && (getauxval(AT_HWCAP2) & (1u << 13));  // Older headers have no name for it.
#elif defined(__aarch64__) && defined(__APPLE__)
  auto is_set = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  has.neon_dot = is_set("hw.optional.arm.FEAT_DotProd");
  has.i8mm = has.neon_dot && is_set("hw.optional.arm.FEAT_I8MM");
#endif
  return has;
}

}  // namespace modelport
