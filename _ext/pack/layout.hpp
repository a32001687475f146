// The best that is known about a puzzle, which each stage of the packer tries to improve.
#pragma once

#include <utility>

#include "pack/puzzle.hpp"

namespace planner::packing {

struct Layout {
  Offsets offsets;
  i64 arena = kForever;
  i64 lower_bound = 0;

  void keep_if_smaller(const Puzzle& puzzle, Offsets other) {
    const i64 top = puzzle.top(other);
    if (top >= arena) return;
    arena = top;
    offsets = std::move(other);
  }
};

}  // namespace planner::packing
