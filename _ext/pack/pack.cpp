#include "pack/pack.hpp"

#include <algorithm>

#include "pack/first_fit.hpp"
#include "pack/solver.hpp"

namespace planner {

using namespace packing;

namespace {

constexpr double kWorkPerEffort = 5e8;

// An empty block conflicts with nothing, so it stays at 0 or where it is fixed.
Offsets offsets_of_empty_blocks(const Problem& problem) {
  Offsets offsets(problem.blocks());
  for (i64 block = 0; block < problem.blocks(); ++block)
    offsets[block] = std::max<i64>(problem.offset[block], 0);
  return offsets;
}

}  // namespace

Packing pack(const Problem& problem, const PackGoal& goal) {
  Meter meter(goal.time_limit);
  const Compressed compressed = compress(problem);
  Packing packing{offsets_of_empty_blocks(problem)};
  i64 least = 0;
  for (i64 block = 0; block < problem.blocks(); ++block) {
    least = std::max(least, packing.offsets[block] + problem.size[block]);
  }

  const i64 unit = compressed.unit;
  const Task task{std::max(goal.target, least) / unit,
                  static_cast<i64>(goal.effort * kWorkPerEffort)};
  const Layout layout = solve(compressed.puzzle, task, meter);
  compressed.copy_back(layout.offsets, packing.offsets);
  packing.arena = std::max(least, layout.arena * unit);
  packing.lower_bound = std::max(least, layout.lower_bound * unit);
  return packing;
}

std::vector<i64> place_greedy_by_size(const Problem& problem) {
  Meter meter;
  const Compressed compressed = compress(problem);
  const Puzzle& puzzle = compressed.puzzle;
  Offsets offsets = only_fixed(puzzle), by_block = offsets_of_empty_blocks(problem);
  fit_in_order(puzzle, rank(puzzle, Ranking::kLargest), offsets, meter, kForever);
  compressed.copy_back(offsets, by_block);
  return by_block;
}

}  // namespace planner
