// Simulated annealing on a schedule, with the budget as a price.
#pragma once

#include <chrono>
#include <vector>

#include "recompute/random.hpp"
#include "recompute/storage_graph.hpp"

namespace planner {

struct Annealing {
  i64 budget = 0;
  i64 work = 0;
  double price = 0;     // a first guess, in nanoseconds per byte
  double heat = 1;      // 1 reshapes the schedule; less stays closer to it
  i64 good_enough = 0;  // a cost at which to stop
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
};

// The best schedule met, which is no worse than the start.
Candidate anneal(const StorageGraph& graph, const std::vector<int>& start,
                 const Annealing& settings, Dice& dice);

}  // namespace planner
