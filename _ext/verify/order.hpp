#pragma once

#include <vector>

#include "verify/verifier.hpp"

namespace planner {

// Throws a Fault unless reordered first runs keep what they must, beyond finding their inputs.
void check_order(const Graph& graph, const std::vector<i64>& first_run);

}  // namespace planner
