#pragma once

#include "recompute/cut.hpp"

namespace planner {

// No plan holds fewer bytes, in any order and with any transfers: at some operator, its operands
// and the sources that must be held then.
Floor operand_floor(const Graph& graph, const StorageGraph& model);

}  // namespace planner
