// What to hold across one operator and what to remake afterwards, as a minimum cut.
#pragma once

#include <vector>

#include "recompute/storage_graph.hpp"

namespace planner {

struct Floor {
  i64 bytes = 0;
  i64 op = 0;  // where that much is held; the operator count means at the finish
};

// No plan in the recorded order and without transfers holds fewer bytes, however much it repeats.
Floor memory_floor(const StorageGraph& graph);

struct CutSchedule {
  std::vector<int> over, under;  // the steps of the nearest choice on each side of the budget
  double price = 0;              // nanoseconds that one more byte at the peak would save
  double least_cost = 0;  // about what any schedule must pay to bring that peak within the budget
};

// The cheapest way to bring the recorded peak within the budget. Later peaks may exceed it.
CutSchedule cut_at_peak(const StorageGraph& graph, i64 budget, i64 work);

}  // namespace planner
