// Our own packer. docs/algorithms.md describes the method.
#pragma once

#include <vector>

#include "core/blocks.hpp"

namespace planner {

struct PackGoal {
  i64 target = 0;         // stop as soon as the arena is no larger than this
  double effort = 1;      // scales the counted work; 0 makes only the quick skyline passes
  double time_limit = 0;  // seconds, or 0 to let the clock play no part
};

struct Packing {
  std::vector<i64> offsets;  // one for each block
  i64 arena = 0;
  i64 lower_bound = 0;  // proved: no arena is smaller

  bool optimal() const { return arena == lower_bound; }
};

// The smallest layout found, which may be above the target. Without a time limit, the same
// problem and goal always give the same layout. Fixed offsets must not clash.
Packing pack(const Problem& problem, const PackGoal& goal = {});

// Largest first, each in the lowest gap; of equal sizes, the earliest and then the first row.
// Gives no offsets if that takes more work than `effort` allows, which grows with the problem.
std::vector<i64> place_greedy_by_size(const Problem& problem, double effort);

// Two blocks whose fixed offsets make them share a byte while both are live, or nothing.
std::vector<i64> find_fixed_clash(const Problem& problem);

}  // namespace planner
