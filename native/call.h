// What an operator sees of the runtime: its attributes, its tensors and the session's threads.
#pragma once

#include <atomic>
#include <new>
#include <vector>

#include "runtime_api.h"

namespace modelport {

// No size or attribute may be larger, so the product of two cannot overflow.
constexpr int64_t kLargestSize = int64_t{1} << 30;

// Thrown for a node or an input that makes no sense. It becomes the runtime's error.
struct Refusal {
  const char* reason;
};

inline void require(bool holds, const char* reason) {
  if (!holds) throw Refusal{reason};
}

// Thrown when the runtime itself reports an error, which is handed back to it.
struct RuntimeError {
  OrtStatus* status;
};

using Sizes = std::vector<int64_t>;

struct Tensor {
  Sizes shape;
  int64_t size;
  const void* data;

  template <typename T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

class Attributes {
 public:
  Attributes(const OrtApi* table, const OrtKernelInfo* info) : table_(table), info_(info) {}

  float number(const char* name) const;
  int64_t integer(const char* name, int64_t least, int64_t most = kLargestSize) const;
  Sizes integers(const char* name, size_t count, int64_t least, int64_t most = kLargestSize) const;

 private:
  const OrtApi* table_;
  const OrtKernelInfo* info_;
};

class Call {
 public:
  Call(const OrtApi* table, OrtKernelContext* context) : table_(table), context_(context) {}

  Tensor input(size_t index, Element type = Element::kFloat) const;
  bool has_output(size_t index) const;
  float* output(size_t index, const Sizes& shape) const;

  // Runs `task(number)` for each number. Waking the session's threads takes longer than a little `work` does, which is
  // counted in vector operations.
  template <typename Task>
  void share(int64_t count, double work, const Task& task) const {
    if (count < 2 || work < kWorthSharing) {
      for (int64_t number = 0; number < count; number++) task(number);
      return;
    }
    struct Shared {
      const Task& task;
      std::atomic<bool> lacks_memory;
    } shared{task, false};
    auto run = [](void* data, size_t number) {
      auto& each = *static_cast<Shared*>(data);
      try {
        each.task(static_cast<int64_t>(number));
      } catch (const std::bad_alloc&) {
        each.lacks_memory = true;  // An exception must not cross the runtime's threads.
      }
    };
    parallel_for(run, static_cast<size_t>(count), &shared);
    if (shared.lacks_memory) throw std::bad_alloc();
  }

 private:
  static constexpr double kWorthSharing = 8000;

  void parallel_for(void (*run)(void*, size_t), size_t count, void* data) const;

  const OrtApi* table_;
  OrtKernelContext* context_;
};

// A node of a session. It does not change once it is made, so any number of threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Call& call) const = 0;
};

}  // namespace modelport
