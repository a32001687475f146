// The run-time policy of Dynamic Tensor Rematerialization (Kirisame et al., 2021), with the same
// order of events and the same ties as the paper's simulator, simrd.
#pragma once

#include "recompute/online_pool.hpp"
#include "recompute/storage_graph.hpp"

namespace planner {

struct OnlinePolicy {
  Heuristic heuristic = Heuristic::kEqClass;
  i64 budget = 0;
  i64 cost_limit = kForever;  // it gives up once recomputation has cost more
  i64 work_limit = kForever;  // or once it has done this much counted work
  u64 seed = 0;
};

struct OnlineRun {
  enum class Outcome { kDone, kOutOfMemory, kThrashed };
  Outcome outcome = Outcome::kDone;
  i64 op = 0;  // the first run at which it failed; the operator count means the finish
  bool sampled = false;
  std::vector<i64> schedule;
};

OnlineRun run_online(const Graph& graph, const StorageGraph& model, const OnlinePolicy& policy);

}  // namespace planner
