// Working memory. Each thread keeps its own from call to call, so it stays in that core's cache.
#pragma once

#include <cstdint>

namespace modelport {

// Outer memory holds packed operands, while the steps that work on them, in any thread, use inner memory.
enum class Use { kOuter, kInner };

// Bytes of outer memory. More would not stay in the caches from the step that writes them to those that read them.
constexpr int64_t kMostShared = 4 << 20;

// Aligned to a cache line, and valid until this thread next asks for the same use. Throws std::bad_alloc.
uint8_t* scratch(Use use, int64_t bytes);

// Arrays that share one piece of working memory, each on cache lines of its own.
class Layout {
 public:
  template <typename T>
  struct Array {
    int64_t offset;

    T* in(uint8_t* memory) const { return reinterpret_cast<T*>(memory + offset); }
  };

  template <typename T>
  Array<T> add(int64_t count) {
    const Array<T> array{bytes_};
    bytes_ += (count * int64_t{sizeof(T)} + 63) / 64 * 64;
    return array;
  }
  uint8_t* take(Use use) const { return scratch(use, bytes_); }

 private:
  int64_t bytes_ = 0;
};

}  // namespace modelport
