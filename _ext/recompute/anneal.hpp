// Simulated annealing on a schedule, with the budget as a price.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "recompute/moves.hpp"
#include "recompute/storage_graph.hpp"

namespace planner {

struct Annealing {
  i64 budget = 0;
  i64 work = 0;
  double price = 0;      // a first guess, in nanoseconds per byte
  double heat = 1;       // how readily it takes a step for the worse at first
  double softness = 1;   // how blurred the budget is at first, in typical storages
  i64 good_enough = 0;   // a cost at which to stop
  double free_heat = 0;  // the least share of the heat for a move that leaves the cost as it is
  i64 long_schedule =
      20'000;  // steps; past this, copying each better one would take most of the time
  std::function<std::unique_ptr<Moves>(Timeline&, const Pressure&)> moves;  // if not the usual ones
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();

  void stop_after(double seconds) {  // 0 means never
    using Clock = std::chrono::steady_clock;
    const std::chrono::duration<double> limit(seconds);
    if (seconds) deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(limit);
  }
  bool is_late() const { return std::chrono::steady_clock::now() >= deadline; }
  bool finished_with(const Candidate& best) const {
    return (best.peak <= budget && best.cost <= good_enough) || is_late();
  }
};

// A schedule with the prices that the search had learnt when it met it; none at first.
struct Priced {
  Candidate schedule;
  std::vector<double> prices = {};
};

// The best schedule met, which is no worse than the start. Only the start's steps need be given.
Priced anneal(const StorageGraph& graph, const Priced& start, const Annealing& settings,
              Random& random);

}  // namespace planner
