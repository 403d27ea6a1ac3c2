// What an operator sees of the runtime: its attributes, its tensors and the session's threads.
#pragma once

#include <atomic>
#include <new>
#include <string>
#include <vector>

#include "grid.h"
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

inline void check(OrtStatus* status) {
  if (status) throw RuntimeError{status};
}

using Sizes = std::vector<int64_t>;

// The count of its elements. It refuses a shape that is too large.
int64_t checked_size(const Sizes& shape);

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
  // Of any length, in int64_t or float.
  template <typename T>
  std::vector<T> list(const char* name) const;

 private:
  const OrtApi* table_;
  const OrtKernelInfo* info_;
};

class Call {
 public:
  Call(const OrtApi* table, OrtKernelContext* context, int64_t threads)
      : table_(table), context_(context), threads_(threads) {}

  Tensor input(size_t index, Element type = Element::kFloat) const;
  // Input 0, and then at most `count` of those from `rest` on.
  std::vector<Tensor> input_and_rest(size_t rest, size_t count = SIZE_MAX) const;
  bool has_output(size_t index) const;
  float* output(size_t index, const Sizes& shape) const;

  Grid plan(const Work& work) const { return plan_grid(work, threads_); }

  // Runs `task(rows, columns)` for each part of the work's grid.
  template <typename Task>
  void share(const Work& work, const Task& task) const {
    if (!work.rows || !work.columns) return;
    struct Shared {
      const Task& task;
      const Grid grid;
      std::atomic<bool> lacks_memory;
    } shared{task, plan(work), false};
    count_work(work, shared.grid, threads_);
    auto run = [](void* data, size_t number) {
      auto& each = *static_cast<Shared*>(data);
      try {
        each.task(each.grid.rows_of(static_cast<int64_t>(number)), each.grid.columns_of(static_cast<int64_t>(number)));
      } catch (const std::bad_alloc&) {
        each.lacks_memory = true;  // An exception must not cross the runtime's threads.
      }
    };
    const auto tasks = static_cast<size_t>(shared.grid.tasks());
    tasks == 1 ? run(&shared, 0) : parallel_for(run, tasks, &shared);
    if (shared.lacks_memory) throw std::bad_alloc();
  }

  // For work with one axis, which takes so many vector operations in all. Runs `task(number)` for each number.
  template <typename Task>
  void share(int64_t count, double cost, const Task& task) const {
    share({count, 1, count ? cost / static_cast<double>(count) : 0}, [&](Range numbers, Range) {
      for (int64_t number = numbers.first; number < numbers.end; number++) task(number);
    });
  }

 private:
  void parallel_for(void (*run)(void*, size_t), size_t count, void* data) const;

  const OrtApi* table_;
  OrtKernelContext* context_;
  int64_t threads_;
};

// A node of a session. It does not change once it is made, so any number of threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Call& call) const = 0;
};

}  // namespace modelport
