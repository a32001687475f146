#include "pack/first_fit.hpp"

#include "pack/occupancy.hpp"

namespace planner::packing {

Offsets only_fixed(const Puzzle& puzzle) {
  Offsets offsets(puzzle.count());
  for (i32 box = 0; box < puzzle.count(); ++box) offsets[box] = puzzle.rule(box).fixed;
  return offsets;
}

bool fit_in_order(const Puzzle& puzzle, const Order& order, Offsets& offsets, Meter& meter,
                  i64 limit) {
  Occupancy occupancy(puzzle, meter);
  for (i32 box = 0; box < puzzle.count(); ++box) {
    if (offsets[box] != kNone) occupancy.take(puzzle.boxes[box], offsets[box]);
  }
  for (i32 box : order) {
    if (offsets[box] != kNone) continue;
    if (meter.past(limit)) return false;
    offsets[box] = occupancy.lowest_gap(puzzle.boxes[box], puzzle.rule(box).alignment, 0);
    occupancy.take(puzzle.boxes[box], offsets[box]);
  }
  return true;
}

}  // namespace planner::packing
