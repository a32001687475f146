// Which first runs must come before which, for a schedule to be valid and its timeline exact.
#pragma once

#include <span>
#include <vector>

#include "recompute/storage_graph.hpp"

namespace planner {

class Precedence {
 public:
  Precedence(const Graph& graph, const StorageGraph& model);

  // Direct edges only.
  std::span<const int> before(int op) const { return before_[op]; }
  std::span<const int> after(int op) const { return after_[op]; }

  // The operators that may not be repeated once this one has run.
  std::span<const int> closed_by(int op) const { return closed_by_[op]; }

 private:
  void require(i64 earlier, i64 later);
  void add_dataflow(const Graph& graph);
  void add_updates(const Graph& graph);
  void add_source_lifetimes(const Graph& graph);
  void add_repeat_limits(const Graph& graph, const StorageGraph& model);

  std::vector<std::vector<int>> before_, after_, closed_by_;
};

}  // namespace planner
