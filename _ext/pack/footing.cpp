#include "pack/footing.hpp"

#include <algorithm>

#include "pack/solver.hpp"

namespace planner::packing {
namespace {

bool splits_well(const Puzzle& puzzle) {
  i32 first = 0, reach = 0;
  for (i32 box = 0; box < puzzle.count(); ++box) {
    if (puzzle.boxes[box].start >= reach) first = box;
    if (box - first > puzzle.count() / 3) return false;
    reach = std::max(reach, puzzle.boxes[box].end);
  }
  return true;
}

}  // namespace

std::optional<Offsets> pack_on_footing(const Puzzle& puzzle, i64 goal, i64 work, Meter& meter) {
  if (puzzle.constrained()) return std::nullopt;
  const auto is_long = [&](const Box& box) { return box.end - box.start > puzzle.columns / 2; };
  Puzzle rest{{}, {}, puzzle.columns};
  rest.boxes.reserve(puzzle.count());
  i64 footing = 0;
  for (const Box& box : puzzle.boxes) {
    if (is_long(box)) {
      footing += box.size;
    } else {
      rest.boxes.push_back(box);
    }
  }
  if (!splits_well(rest) || footing + rest.lower_bound() > goal) return std::nullopt;

  const Layout above = solve(std::move(rest), {goal - footing, work, Scope::kAboveFooting}, meter);
  Offsets offsets(puzzle.count());
  auto next = above.offsets.begin();
  for (i64 box = 0, stacked = 0; box < puzzle.count(); ++box) {
    if (is_long(puzzle.boxes[box])) {
      offsets[box] = stacked;
      stacked += puzzle.boxes[box].size;
    } else {
      offsets[box] = footing + *next++;
    }
  }
  return offsets;
}

}  // namespace planner::packing
