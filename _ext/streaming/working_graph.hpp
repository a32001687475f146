// A trace as recomputation should see it when weights come from the host as they are needed.
#pragma once

#include <deque>
#include <vector>

#include "core/graph.hpp"

namespace planner {

// The operators are in a given order, and the given sources take no room.
class WorkingGraph {
 public:
  WorkingGraph(const Graph& whole, const std::vector<i64>& order, Column sources);
  WorkingGraph(const WorkingGraph&) = delete;

  Graph graph;

 private:
  std::vector<i64>& own(Column& column);

  std::deque<std::vector<i64>> columns_;  // what `graph` borrows, where it differs from the whole
};

}  // namespace planner
