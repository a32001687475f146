#pragma once

#include "verify/verifier.hpp"

namespace planner {

// Returns the most bytes live at once, or throws a Fault if two live placements share a byte.
// `end` replaces the plan's own, being one step shorter where a copy is written over in place.
i64 check_disjoint(const Graph& graph, const PlanView& plan, Column end);

}  // namespace planner
