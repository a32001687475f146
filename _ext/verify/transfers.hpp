// The rules and figures of a plan's transfers that do not depend on its placements.
#pragma once

#include <vector>

#include "verify/verifier.hpp"

namespace planner {

// For each buffer, whether it lives on the host. Throws a Fault if one cannot.
std::vector<bool> sources_on_host(const Graph& graph, const PlanView& plan);

// Throws a Fault unless each computed storage is sent once, and fetched only after it has arrived.
void check_transfer_list(const Graph& graph, const PlanView& plan,
                         const std::vector<bool>& on_host);

// These two need a valid schedule and list.
i64 stall_cost(const Graph& graph, const PlanView& plan);
i64 host_bytes(const Graph& graph, const PlanView& plan);

}  // namespace planner
