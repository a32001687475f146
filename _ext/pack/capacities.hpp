// Chooses the capacities that the exact search is asked about.
#pragma once

#include "pack/layout.hpp"
#include "pack/search.hpp"

namespace planner::packing {

// A tight capacity prunes hardest and is often the easiest to meet, so running out of conflicts
// says nothing about the next one and bisection would mislead. Runs at the goal therefore
// alternate with runs between the goal and the best arena so far.
class CapacitySearch {
 public:
  CapacitySearch(const Instance& instance, Meter& meter, u64 seed)
      : instance_(instance), search_(instance, meter, seed) {}

  // One run of the search. `goal` is at least the lower bound and below the arena.
  void improve(Layout& best, i64 goal, i64 limit);

 private:
  const Instance& instance_;
  Search search_;
  u64 runs_ = 0;
  i64 refuted_goal_ = kNone;
};

}  // namespace planner::packing
