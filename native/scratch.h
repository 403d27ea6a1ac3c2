// Working memory. Each thread keeps its own from call to call, so it stays in that core's cache.
#pragma once

#include <cstdint>

namespace modelport {

// Outer memory holds packed operands, while the steps that work on them, in any thread, use inner memory.
enum class Use { kOuter, kInner };

// Aligned to a cache line, and valid until this thread next asks for the same use. Throws std::bad_alloc.
uint8_t* scratch(Use use, int64_t bytes);

}  // namespace modelport
