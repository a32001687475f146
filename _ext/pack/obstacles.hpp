// Where fixed offsets and alignments allow a box to go.
#pragma once

#include <optional>

#include "pack/occupancy.hpp"

namespace planner::packing {

class Obstacles {
 public:
  Obstacles(const Puzzle& puzzle, Meter& meter) : puzzle_(puzzle) {
    for (i32 box = 0; box < std::ssize(puzzle.rules); ++box) {
      if (puzzle.rules[box].fixed == kNone) continue;
      if (!fixed_) fixed_.emplace(puzzle, meter);
      fixed_->take(puzzle.boxes[box], puzzle.rules[box].fixed);
    }
  }

  // The lowest offset, `from` or above, that is aligned and clear of the fixed boxes.
  // A fixed box has only its own.
  i64 lowest_allowed(i32 box, i64 from) {
    if (!puzzle_.constrained()) return from;
    const auto [fixed, alignment] = puzzle_.rules[box];
    if (fixed != kNone) return fixed;
    return fixed_ ? fixed_->lowest_gap(puzzle_.boxes[box], alignment, from)
                  : round_up(from, alignment);
  }

 private:
  const Puzzle& puzzle_;
  std::optional<Occupancy> fixed_;
};

}  // namespace planner::packing
