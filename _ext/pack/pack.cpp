#include "pack/pack.hpp"

#include <algorithm>
#include <bit>

#include "core/sorting.hpp"
#include "pack/skyline.hpp"

namespace planner {

Packing pack(const Problem& problem, const PackGoal& goal) {
  using namespace packing;
  std::vector<i32> blocks;
  const Puzzle puzzle = compress(problem, blocks);
  Packing best{std::vector<i64>(problem.blocks())};
  if (blocks.empty()) return best;
  best.lower_bound = std::ranges::max(puzzle.loads());
  best.arena = kForever;

  std::vector<i64> length, size, area;
  for (const Box& box : puzzle.boxes) {
    length.push_back(box.start - box.end);
    size.push_back(-box.size);
    area.push_back(-std::bit_cast<i64>(static_cast<double>(box.size) * (box.end - box.start)));
  }
  SpanTree tree(puzzle);
  const std::pair<Column, Column> rankings[] = {{length, size}, {area, length}, {size, length}};
  for (const auto& [key, tie_break] : rankings) {
    std::vector<i32> ranks(puzzle.count());
    for (i32 rank = 0; i64 box : order_by(key, tie_break)) ranks[box] = rank++;
    const Offsets offsets = fill_skyline(puzzle, tree, ranks);
    if (const i64 arena = puzzle.top(offsets); arena < best.arena) {
      best.arena = arena;
      for (i32 box = 0; box < puzzle.count(); ++box) best.offsets[blocks[box]] = offsets[box];
    }
    if (best.arena <= std::max(best.lower_bound, goal.target)) break;
  }
  return best;
}

}  // namespace planner
