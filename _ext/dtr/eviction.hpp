// MegEngine's static eviction pass. docs/algorithms.md says where this departs from it.
#pragma once

#include <vector>

#include "dtr/scores.hpp"

namespace planner::dtr {

struct Settings {
  i64 threshold = 0;     // evict while the bytes in use would reach this
  i64 minimum_size = 0;  // smaller storages are not evicted
  i64 unit = 1;          // sizes are rounded up to this
  i64 max_steps = 0;
  Weights weights;
};

// A valid schedule, which may need more than the threshold. Empty if it would pass `max_steps`.
std::vector<i64> schedule_evictions(const Graph& graph, const Settings& settings);

}  // namespace planner::dtr
