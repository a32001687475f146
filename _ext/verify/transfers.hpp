// The rules and figures of a plan's transfers that do not depend on its placements.
#pragma once

#include "verify/verifier.hpp"

namespace planner {

// Throws a Fault unless each storage is sent once, and fetched only after it has arrived.
void check_transfer_list(const Graph& graph, const PlanView& plan);

// These two need a valid schedule and list.
i64 stall_cost(const Graph& graph, const PlanView& plan);
i64 host_bytes(const Graph& graph, const PlanView& plan);

}  // namespace planner
