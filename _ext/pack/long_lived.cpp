#include "pack/long_lived.hpp"

#include <algorithm>

#include "pack/solver.hpp"

namespace planner::packing {
namespace {

bool splits_well(const Instance& instance) {
  i32 first = 0, reach = 0;
  for (i32 box = 0; box < instance.count(); ++box) {
    if (instance.boxes[box].start >= reach) first = box;
    if (box - first > instance.count() / 3) return false;
    reach = std::max(reach, instance.boxes[box].end);
  }
  return true;
}

}  // namespace

std::optional<Offsets> pack_above_long_lived(const Instance& instance, i64 goal, i64 work,
                                             Meter& meter) {
  if (instance.constrained()) return std::nullopt;
  const auto is_long = [&](const Box& box) { return box.end - box.start > instance.columns / 2; };
  Instance rest{{}, {}, instance.columns};
  rest.boxes.reserve(instance.count());
  i64 base = 0;
  for (const Box& box : instance.boxes) {
    if (is_long(box)) {
      base += box.size;
    } else {
      rest.boxes.push_back(box);
    }
  }
  if (!splits_well(rest) || base + rest.lower_bound() > goal) return std::nullopt;

  const Layout above = solve(std::move(rest), {goal - base, work, Scope::kAboveLongLived}, meter);
  Offsets offsets(instance.count());
  auto next = above.offsets.begin();
  for (i64 box = 0, stacked = 0; box < instance.count(); ++box) {
    if (is_long(instance.boxes[box])) {
      offsets[box] = stacked;
      stacked += instance.boxes[box].size;
    } else {
      offsets[box] = base + *next++;
    }
  }
  return offsets;
}

}  // namespace planner::packing
