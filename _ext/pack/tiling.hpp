// How much of a valley must stay bare once a given box is laid on it.
#pragma once

#include <vector>

#include "pack/outline.hpp"

namespace planner::packing {

// Two shortest-path sweeps over the valley. A candidate covers its columns for free, and a bare
// column costs more the less slack it has.
class Tiling {
 public:
  explicit Tiling(const Instance& instance)
      : boxes_(instance.boxes), before_(instance.columns + 1), after_(instance.columns + 1) {}

  // `candidates` are in order of start.
  void survey(const Outline& outline, Span valley, const std::vector<i32>& candidates);

  // What the cheapest cover with this box costs, beyond the cheapest of all.
  double regret(i32 box) const;

 private:
  const std::vector<Box>& boxes_;
  std::vector<double> before_, after_;  // the cost of covering each side of a column's start
  double cheapest_ = 0;
};

}  // namespace planner::packing
