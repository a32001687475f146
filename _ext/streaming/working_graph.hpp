// A trace as recomputation should see it when weights come from the host as they are needed.
#pragma once

#include <deque>
#include <vector>

#include "core/graph.hpp"

namespace planner {

// The operators in a given order. The given sources take no room, and each operator that reads some
// has instead one more output, of their size, which nothing reads.
class WorkingGraph {
 public:
  WorkingGraph(const Graph& whole, i64 unit, const std::vector<i64>& order, Column sources);
  WorkingGraph(const WorkingGraph&) = delete;

  Graph graph;

 private:
  std::vector<i64>& owned(std::vector<i64> values) { return columns_.emplace_back(std::move(values)); }

  std::deque<std::vector<i64>> columns_;  // what `graph` borrows
};

}  // namespace planner
