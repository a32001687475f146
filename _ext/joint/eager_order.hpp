#pragma once

#include <vector>

#include "core/graph.hpp"

namespace planner {

// The recorded order, but with the operators from `first` on, which are the optimizer's, moved up
// so that each update follows its gradient wherever the data allows.
std::vector<i64> eager_order(const Graph& graph, i64 first);

}  // namespace planner
