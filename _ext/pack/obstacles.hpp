// Where fixed offsets and alignments allow a box to go.
#pragma once

#include <optional>

#include "pack/occupancy.hpp"

namespace planner::packing {

class Obstacles {
 public:
  Obstacles(const Instance& instance, Meter& meter) : instance_(instance) {
    for (i32 box = 0; box < std::ssize(instance.rules); ++box) {
      if (instance.rules[box].fixed == kNone) continue;
      if (!fixed_) fixed_.emplace(instance, meter);
      fixed_->take(instance.boxes[box], instance.rules[box].fixed);
    }
  }

  // The lowest offset, `from` or above, that is aligned and clear of the fixed boxes.
  // A fixed box has only its own.
  i64 lowest_allowed(i32 box, i64 from) {
    if (!instance_.constrained()) return from;
    const auto [fixed, alignment] = instance_.rules[box];
    if (fixed != kNone) return fixed;
    return fixed_ ? fixed_->lowest_gap(instance_.boxes[box], alignment, from)
                  : round_up(from, alignment);
  }

 private:
  const Instance& instance_;
  std::optional<Occupancy> fixed_;
};

}  // namespace planner::packing
