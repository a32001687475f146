#include "pack/skyline.hpp"

#include <algorithm>

#include "core/interrupt.hpp"

namespace planner::packing {

Offsets fill_skyline(const Puzzle& puzzle, SpanTree& tree, const std::vector<i32>& ranks) {
  struct Stretch {
    i32 start, end;
    i64 height;
  };
  // Valleys do not affect one another, so the leftmost will do and no heap is needed. The outline
  // is two stacks that meet at the valley, and it only falls from left to right up to there.
  std::vector<Stretch> left{{0, 0, kForever}}, right{{0, 0, kForever}};
  Stretch here{0, puzzle.columns, 0};
  const auto pop = [](std::vector<Stretch>& side) {
    const Stretch nearest = side.back();
    side.pop_back();
    return nearest;
  };

  tree.fill(ranks);
  Offsets offsets(puzzle.count());
  for (i32 placed = 0; placed < puzzle.count();) {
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
    } else if (const i32 best = tree.take_best(here.start, here.end); best == kNone) {
      here.height = std::min(left.back().height, right.back().height);
    } else {
      poll_interrupt(placed++);
      const Box& box = puzzle.boxes[best];
      offsets[best] = here.height;
      if (box.end < here.end) right.push_back({box.end, here.end, here.height});
      if (box.start > here.start) left.push_back({here.start, box.start, here.height});
      here = {box.start, box.end, here.height + box.size};
    }
  }
  return offsets;
}

}  // namespace planner::packing
