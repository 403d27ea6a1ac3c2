#include "scratch.h"

#include <cstdlib>
#include <new>

#include "path.h"

namespace modelport {
namespace {

// One huge call should not hold its memory for ever.
constexpr int64_t kMostKept = 16 << 20;

struct Held {
  void* data = nullptr;
  int64_t bytes = 0;
  ~Held() { std::free(data); }
};

}  // namespace

uint8_t* scratch(Use use, int64_t bytes) {
  thread_local Held all[2];
  Held& held = all[static_cast<int>(use)];
  if (!held.data || bytes > held.bytes || (held.bytes > kMostKept && bytes < held.bytes / 16)) {
    std::free(held.data);
    held.bytes = 0;
    held.data = std::aligned_alloc(kLine, static_cast<size_t>(round_up(bytes + 1, kLine)));
    if (!held.data) throw std::bad_alloc();
    held.bytes = bytes;
  }
  return static_cast<uint8_t*>(held.data);
}

}  // namespace modelport
