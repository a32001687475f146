// What the online DTR policy must not evict, so that its schedule obeys the plan rules.
//
// The paper assumes that every operator can be repeated at any time. Where one cannot, its outputs
// and all that depends on them are frozen in time: made resident, and kept while anything might
// have to be remade from them.
#pragma once

#include <vector>

#include "recompute/storage_graph.hpp"

namespace planner {

// For each storage, as stages; kForever means never.
struct Holds {
  std::vector<i64> frozen_from;
  std::vector<i64> freed_at;
};

Holds find_holds(const Graph& graph, const StorageGraph& storages);

}  // namespace planner
