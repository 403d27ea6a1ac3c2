#include "path.h"

#include <cstdlib>
#include <cstring>

#include "call.h"
#include "cpu.h"

namespace modelport {

// Weak, since a build has only the paths of its architecture that its compiler knows.
[[gnu::weak]] extern const Path avx512_bf16_path, avx512_vnni_path, avx_vnni_path, avx512_path, avx2_path,
    neon_i8mm_path, neon_dot_path;
extern const Path portable_path;

namespace {

struct Offer {
  const char* name;
  const Path* path;
};

// The fastest first.
const std::vector<Offer>& offers() {
  static const std::vector<Offer> found = [] {
    const Features has = read_features();
    std::vector<Offer> usable;
    auto offer = [&](bool runs, const char* name, const Path* path) {
      if (runs && path) usable.push_back({name, path});
    };
    offer(has.avx512_bf16, "avx512-bf16", &avx512_bf16_path);
    offer(has.avx512_vnni, "avx512-vnni", &avx512_vnni_path);
    offer(has.avx_vnni, "avx-vnni", &avx_vnni_path);
    offer(has.avx512, "avx512", &avx512_path);
    offer(has.avx2, "avx2", &avx2_path);
    offer(has.i8mm, "neon-i8mm", &neon_i8mm_path);
    offer(has.neon_dot, "neon-dot", &neon_dot_path);
    offer(true, "portable", &portable_path);
    return usable;
  }();
  return found;
}

}  // namespace

const Path& choose_path() {
  const char* wanted = std::getenv("MODELPORT_KERNELS");
  for (const Offer& offer : offers()) {
    if (!wanted || !*wanted || std::strcmp(wanted, offer.name) == 0) return *offer.path;
  }
  throw Refusal{"MODELPORT_KERNELS names a path that this CPU cannot run"};
}

}  // namespace modelport

// The paths that run here, the fastest first, and then null.
extern "C" [[gnu::visibility("default")]] const char* modelport_path_name(size_t number) {
  const auto& all = modelport::offers();
  return number < all.size() ? all[number].name : nullptr;
}
