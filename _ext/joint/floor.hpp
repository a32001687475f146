#pragma once

#include "recompute/cut.hpp"

namespace planner {

// No plan holds fewer bytes, in any order and with any transfers: at some operator, its operands
// and the sources that must be held then. With `host_sources`, those that could be on the host need
// not.
Floor operand_floor(const Graph& graph, const StorageGraph& model, bool host_sources);

}  // namespace planner
