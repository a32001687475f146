// Our own recompute planner. docs/algorithms.md describes the method.
#pragma once

#include <vector>

#include "recompute/storage_graph.hpp"

namespace planner {

struct RematGoal {
  i64 budget = 0;         // on live bytes
  double effort = 1;      // scales the counted work
  double time_limit = 0;  // seconds, or 0 to let the clock play no part
  u64 seed = 0;
};

// The best schedule found, which may be over budget. It is no worse than any of `rivals`.
std::vector<i64> remat(const Graph& graph, const StorageGraph& model, const RematGoal& goal,
                       const std::vector<Column>& rivals);

// One run from the cut, which has little fixed cost. It may be over budget too.
std::vector<i64> remat_once(const StorageGraph& model, const RematGoal& goal);

// A shorter search that stays near a schedule, for a budget a little away from its own.
std::vector<i64> adjust(const StorageGraph& model, const RematGoal& goal, Column schedule);

// The smallest peak that a quick search reaches. Unlike the floor, it is known to be possible.
i64 least_reached(const StorageGraph& model);

}  // namespace planner
