// How an operator's work is cut into tasks. Every operator describes it as a table, and one function cuts them all.
#pragma once

#include <cstdint>

namespace modelport {

// Costs are in vector operations. A task pays for each of its cells, and once for each row and column that it touches,
// such as for rounding the row, or for reading the column's weights.
struct Work {
  int64_t rows, columns;
  double cell_cost, row_cost = 0, column_cost = 0, task_cost = 0;
  bool is_repeated = false;  // Then each thread gets one task, so that it finds its columns in its cache again.
};

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  // From a count of tiles to one of their items, of which there are `all`.
  Range in_items(int64_t tile, int64_t all) const { return {first * tile, end * tile < all ? end * tile : all}; }
};

struct Grid {
  int64_t rows, columns, row_parts, column_parts;
  double cost;  // Until the last thread is done.

  int64_t tasks() const { return row_parts * column_parts; }
  Range rows_of(int64_t task) const { return part(rows, row_parts, task / column_parts); }
  Range columns_of(int64_t task) const { return part(columns, column_parts, task % column_parts); }

 private:
  static Range part(int64_t size, int64_t parts, int64_t number) {
    return {size * number / parts, size * (number + 1) / parts};
  }
};

// The grid that ends soonest. The work must not be empty.
Grid plan_grid(const Work& work, int64_t threads);
// Adds a grid to what modelport_count_work was last given, if anything.
void count_work(const Work& work, const Grid& grid, int64_t threads);

}  // namespace modelport
