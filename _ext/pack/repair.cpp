#include "pack/repair.hpp"

#include <algorithm>

#include "pack/first_fit.hpp"
#include "pack/solver.hpp"

namespace planner::packing {

Repair::Repair(const Puzzle& puzzle, Meter& meter, const Layout& best, i64 goal)
    : puzzle_(puzzle),
      meter_(meter),
      loads_(puzzle.loads()),
      largest_first_(rank(puzzle, Ranking::kLargest)),
      in_core_(puzzle.count()) {
  const i64 margin = std::max<i64>(best.arena - goal, goal / 20);
  const i64 nearly_full = std::min(goal - margin, std::ranges::max(loads_));
  std::vector<bool> tight(puzzle.columns);
  for (i32 column = 0; column < puzzle.columns; ++column) {
    tight[column] = loads_[column] >= nearly_full;
  }
  add_boxes_live_in(tight);
  for (i32 box = 0; box < puzzle.count(); ++box) {
    if (puzzle.rule(box).fixed != kNone) in_core_[box] = true;
  }
}

bool Repair::is_worthwhile() const {
  const i64 others = std::ranges::count(in_core_, false);
  return others > 200 && others > puzzle_.count() / 4;
}

void Repair::improve(Layout& best, i64 goal, i64 limit) {
  Compressed core = compress(puzzle_, in_core_);
  meter_.spend(100 * i64{puzzle_.count()});
  const i64 work = (limit - meter_.spent()) / 3;
  const Layout packed =
      solve(std::move(core.puzzle), {goal / core.unit, work, Scope::kCore}, meter_);
  best.lower_bound = std::max(best.lower_bound, packed.lower_bound * core.unit);
  if (packed.arena * core.unit >= best.arena) return;

  Offsets offsets(puzzle_.count(), kNone);
  core.copy_back(packed.offsets, offsets);
  if (!fit_in_order(puzzle_, largest_first_, offsets, meter_, limit)) return;
  grow_core(offsets, std::max(goal, packed.arena * core.unit));
  best.keep_if_smaller(puzzle_, std::move(offsets));
}

void Repair::grow_core(const Offsets& offsets, i64 line) {
  std::vector<bool> fullest(puzzle_.columns);
  for (i32 box = 0; box < puzzle_.count(); ++box) {
    const auto [start, end, size] = puzzle_.boxes[box];
    if (offsets[box] + size <= line) continue;
    fullest[std::max_element(loads_.begin() + start, loads_.begin() + end) - loads_.begin()] = true;
    meter_.spend(end - start);
  }
  add_boxes_live_in(fullest);
}

void Repair::add_boxes_live_in(const std::vector<bool>& columns) {
  i32 next = puzzle_.columns;  // the first of those columns from the box's start on
  for (i32 box = puzzle_.count() - 1, seen = next; box >= 0; --box) {
    while (seen > puzzle_.boxes[box].start) {
      if (columns[--seen]) next = seen;
    }
    if (next < puzzle_.boxes[box].end) in_core_[box] = true;
  }
}

}  // namespace planner::packing
