// From the steps of a search to what a plan holds.
#pragma once

#include <vector>

#include "joint/joint.hpp"
#include "joint/link.hpp"

namespace planner {

// Each transfer is given the shortest span that stalls nothing more, within the one that the steps
// allow it. Shorter lifetimes are easier to pack.
Timetable timetable_of(const Graph& graph, const StorageGraph& model, const LinkTerms& link,
                       const std::vector<int>& steps);

}  // namespace planner
