#include "pack/skyline.hpp"

#include <algorithm>

namespace planner::packing {

Offsets Skyline::fill(const Order& order) {
  struct Stretch {
    i32 start, end;
    i64 height;
  };
  // Valleys do not affect one another, so the leftmost will do and no heap is needed. The outline
  // is two stacks that meet at the valley, and it only falls from left to right up to there.
  std::vector<Stretch> left{{0, 0, kForever}}, right{{0, 0, kForever}};
  Stretch here{0, instance_.columns, 0};
  const auto pop = [](std::vector<Stretch>& side) {
    const Stretch nearest = side.back();
    side.pop_back();
    return nearest;
  };

  tree_.fill(order);
  Offsets offsets(instance_.count());
  for (i32 placed = 0; placed < instance_.count();) {
    if (left.back().height == here.height) {
      here.start = pop(left).start;
    } else if (left.back().height < here.height) {
      right.push_back(here);
      here = pop(left);
    } else if (right.back().height == here.height) {
      here.end = pop(right).end;
    } else if (right.back().height < here.height) {
      left.push_back(here);
      here = pop(right);
    } else if (const i32 best = tree_.take_best(here.start, here.end); best == kNone) {
      here.height = std::min(left.back().height, right.back().height);
    } else {
      meter_.spend(500);
      ++placed;
      const Box& box = instance_.boxes[best];
      offsets[best] = obstacles_.lowest_allowed(best, here.height);
      if (instance_.rule(best).fixed != kNone) continue;  // the others step over it
      if (box.end < here.end) right.push_back({box.end, here.end, here.height});
      if (box.start > here.start) left.push_back({here.start, box.start, here.height});
      here = {box.start, box.end, offsets[best] + box.size};
    }
  }
  return offsets;
}

}  // namespace planner::packing
