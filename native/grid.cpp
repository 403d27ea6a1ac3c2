#include "grid.h"

#include <atomic>

#include "path.h"

namespace modelport {
namespace {

constexpr double kWakingCost = 14000, kCostForEachThread = 20, kTaskCost = 100;
// Threads are never equally fast. If each has several tasks, the quick ones take over those of the slow.
constexpr double kUnevenness = 0.3;
constexpr int64_t kMostWaves = 8;

std::atomic<double*> counts{nullptr};

double as_double(int64_t number) { return static_cast<double>(number); }

double cost_of_task(const Work& work, int64_t row_parts, int64_t column_parts) {
  const double rows = as_double(divide_up(work.rows, row_parts));
  const double columns = as_double(divide_up(work.columns, column_parts));
  return rows * columns * work.cell_cost + rows * work.row_cost + columns * work.column_cost;
}

}  // namespace

Grid plan_grid(const Work& work, int64_t threads) {
  Grid best{work.rows, work.columns, 1, 1, cost_of_task(work, 1, 1)};
  if (threads == 1 || best.cost < kWakingCost) return best;
  for (int64_t waves = 1; waves <= (work.is_repeated ? 1 : kMostWaves); waves += divide_up(waves, 3)) {
    const int64_t room = waves * threads;
    for (int64_t column_parts = 1; column_parts <= least(work.columns, room);) {
      const int64_t row_parts = least(work.rows, room / column_parts), tasks = row_parts * column_parts;
      const double turns = as_double(divide_up(tasks, threads)), task = cost_of_task(work, row_parts, column_parts);
      const double waking = kWakingCost + kCostForEachThread * as_double(least(tasks, threads));
      const double cost = (turns + kUnevenness) * (task + work.task_cost + kTaskCost) + waking;
      if (cost < best.cost) best = {work.rows, work.columns, row_parts, column_parts, cost};
      // The next count that makes a task narrower.
      const int64_t width = divide_up(work.columns, column_parts);
      column_parts = width == 1 ? work.columns + 1 : divide_up(work.columns, width - 1);
    }
  }
  return best;
}

void count_work(const Work& work, const Grid& grid, int64_t threads) {
  double* sums = counts.load(std::memory_order_relaxed);
  if (!sums) return;
  const Work cells{work.rows, work.columns, work.cell_cost};
  sums[0] += cost_of_task(cells, 1, 1);
  sums[1] += cost_of_task(cells, grid.row_parts, grid.column_parts) * as_double(round_up(grid.tasks(), threads));
}

}  // namespace modelport

// For benchmarks. Until it is given null, each grid adds to two sums: its work, and the work that its threads had time
// for, if each of them waits for the longest task.
extern "C" [[gnu::visibility("default")]] void modelport_count_work(double* sums) { modelport::counts = sums; }

// For tests: the parts that the rows and the columns are cut into.
extern "C" [[gnu::visibility("default")]] void modelport_plan_grid(const modelport::Work* work, int64_t threads,
                                                                   int64_t* parts) {
  const modelport::Grid grid = modelport::plan_grid(*work, threads);
  parts[0] = grid.row_parts;
  parts[1] = grid.column_parts;
}
