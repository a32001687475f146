// Segment checkpointing (Chen et al., 2016). docs/algorithms.md states the rule.
#pragma once

#include "recompute/storage_graph.hpp"

namespace planner {

// With `segment_bytes` 0, the best over a ladder of segment sizes.
Candidate checkpoint(const StorageGraph& graph, i64 budget, i64 segment_bytes = 0);

}  // namespace planner
