#include "pack/pack.hpp"

#include <algorithm>

#include "core/sorting.hpp"
#include "pack/first_fit.hpp"
#include "pack/solver.hpp"

namespace planner {

using namespace packing;

namespace {

constexpr double kWorkPerEffort = 5e8;
constexpr double kGreedyWork = 3e9, kGreedyWorkPerBox = 2e4;  // far above what real traces take

// An empty block conflicts with nothing, so it stays at 0 or where it is fixed.
Offsets offsets_of_empty_blocks(const Problem& problem) {
  Offsets offsets(problem.blocks());
  for (i64 block = 0; block < problem.blocks(); ++block) {
    offsets[block] = std::max<i64>(problem.offset[block], 0);
  }
  return offsets;
}

// Ties go by the problem's own time, which is finer than the instance's columns.
Order largest_then_earliest(const Problem& problem, const std::vector<i32>& rows) {
  std::vector<i64> minus_size(problem.blocks()), box_of_row(problem.blocks(), kNone);
  for (i64 box = 0; i32 row : rows) {
    minus_size[row] = -problem.size[row];
    box_of_row[row] = box++;
  }
  Order order;
  for (i64 row : order_by(minus_size, problem.start)) {
    if (box_of_row[row] != kNone) order.push_back(static_cast<i32>(box_of_row[row]));
  }
  return order;
}

}  // namespace

Packing pack(const Problem& problem, const PackGoal& goal) {
  Meter meter(goal.time_limit);
  Compressed compressed = compress(problem);
  i64 least = 0;  // what any one block needs, an empty one included
  for (i64 block = 0; block < problem.blocks(); ++block) {
    least = std::max(least, std::max<i64>(problem.offset[block], 0) + problem.size[block]);
  }

  const i64 unit = compressed.unit;
  const Task task{std::max(goal.target, least) / unit,
                  static_cast<i64>(goal.effort * kWorkPerEffort)};
  const Layout layout = solve(std::move(compressed.instance), task, meter);
  Packing packing{offsets_of_empty_blocks(problem)};
  compressed.copy_back(layout.offsets, packing.offsets);
  packing.arena = std::max(least, layout.arena * unit);
  packing.lower_bound = std::max(least, layout.lower_bound * unit);
  return packing;
}

std::vector<i64> place_greedy_by_size(const Problem& problem, double effort) {
  Meter meter;
  const Compressed compressed = compress(problem);
  const Instance& instance = compressed.instance;
  Offsets offsets = only_fixed(instance), by_block = offsets_of_empty_blocks(problem);
  const Order order = largest_then_earliest(problem, compressed.rows);
  const double work = effort * (kGreedyWork + kGreedyWorkPerBox * instance.count());
  if (!fit_in_order(instance, order, offsets, meter, static_cast<i64>(work))) return {};
  compressed.copy_back(offsets, by_block);
  return by_block;
}

}  // namespace planner
