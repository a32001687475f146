// Proves a plan on memory.
#pragma once

#include "replay/program.hpp"

namespace planner {

// With `compact`, each stretch between two addresses that the plan mentions becomes one word, so
// exactly the same placements overlap, and an overlap of one byte costs a whole word.
Failure replay_on_host(const Graph& graph, const PlanView& plan, bool compact);

// The same commands for a GPU to run, flattened to their 64-bit fields.
Failure write_program(const Graph& graph, const PlanView& plan, bool compact,
                      std::vector<i64>& fields);

}  // namespace planner
