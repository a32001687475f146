#include "pack/repair.hpp"

#include <algorithm>

#include "pack/first_fit.hpp"
#include "pack/solver.hpp"

namespace planner::packing {

Repair::Repair(const Instance& instance, Meter& meter, const Layout& best, i64 goal)
    : instance_(instance),
      meter_(meter),
      loads_(instance.loads()),
      largest_first_(rank(instance, Ranking::kLargest)),
      in_core_(instance.count()) {
  const i64 margin = std::max<i64>(best.arena - goal, goal / 20);
  const i64 nearly_full = std::min(goal - margin, std::ranges::max(loads_));
  std::vector<bool> tight(instance.columns);
  for (i32 column = 0; column < instance.columns; ++column) {
    tight[column] = loads_[column] >= nearly_full;
  }
  add_boxes_live_in(tight);
  for (i32 box = 0; box < instance.count(); ++box) {
    if (instance.rule(box).fixed != kNone) in_core_[box] = true;
  }
}

bool Repair::is_worthwhile() const {
  const i64 others = std::ranges::count(in_core_, false);
  return others > 200 && others > instance_.count() / 4;
}

void Repair::improve(Layout& best, i64 goal, i64 limit) {
  Compressed core = compress(instance_, in_core_);
  meter_.spend(100 * i64{instance_.count()});
  const i64 work = (limit - meter_.spent()) / 3;
  const Layout packed =
      solve(std::move(core.instance), {goal / core.unit, work, Scope::kCore}, meter_);
  best.lower_bound = std::max(best.lower_bound, packed.lower_bound * core.unit);
  if (packed.arena * core.unit >= best.arena) return;

  Offsets offsets(instance_.count(), kNone);
  core.copy_back(packed.offsets, offsets);
  if (!fit_in_order(instance_, largest_first_, offsets, meter_, limit)) return;
  grow_core(offsets, std::max(goal, packed.arena * core.unit));
  best.keep_if_smaller(instance_, std::move(offsets));
}

void Repair::grow_core(const Offsets& offsets, i64 line) {
  std::vector<bool> fullest(instance_.columns);
  for (i32 box = 0; box < instance_.count(); ++box) {
    const auto [start, end, size] = instance_.boxes[box];
    if (offsets[box] + size <= line) continue;
    fullest[std::max_element(loads_.begin() + start, loads_.begin() + end) - loads_.begin()] = true;
    meter_.spend(end - start);
  }
  add_boxes_live_in(fullest);
}

void Repair::add_boxes_live_in(const std::vector<bool>& columns) {
  i32 next = instance_.columns;  // the first of those columns from the box's start on
  for (i32 box = instance_.count() - 1, seen = next; box >= 0; --box) {
    while (seen > instance_.boxes[box].start) {
      if (columns[--seen]) next = seen;
    }
    if (next < instance_.boxes[box].end) in_core_[box] = true;
  }
}

}  // namespace planner::packing
