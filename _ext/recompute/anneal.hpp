// Simulated annealing on a schedule, with the budget as a price.
#pragma once

#include <chrono>
#include <vector>

#include "recompute/dice.hpp"
#include "recompute/storage_graph.hpp"

namespace planner {

struct Annealing {
  i64 budget = 0;
  i64 work = 0;
  double price = 0;     // a first guess, in nanoseconds per byte
  double heat = 1;      // how readily it takes a step for the worse at first
  double softness = 1;  // how blurred the budget is at first, in typical storages
  i64 good_enough = 0;  // a cost at which to stop
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();

  bool finished_with(const Candidate& best) const {
    return (best.peak <= budget && best.cost <= good_enough) ||
           std::chrono::steady_clock::now() >= deadline;
  }
};

// A schedule with the prices that the search had learnt when it met it; none at first.
struct Priced {
  Candidate schedule;
  std::vector<double> prices = {};
};

// The best schedule met, which is no worse than the start. Only the start's steps need be given.
Priced anneal(const StorageGraph& graph, const Priced& start, const Annealing& settings,
              Dice& dice);

}  // namespace planner
