// Maximum flow and minimum cut, by Dinic's algorithm.
#pragma once

#include <vector>

#include "core/column.hpp"

namespace planner {

class FlowNetwork {
 public:
  static constexpr int kSource = 0, kSink = 1;
  static constexpr i64 kUnlimited = i64{1} << 62;

  explicit FlowNetwork(int nodes) : first_(nodes, kNone) {}

  void connect(int from, int to, i64 capacity);

  // The flow sent. It is the maximum unless `work`, which counts down in edges, runs out.
  i64 saturate(i64& work);

  // After `saturate`: whether the node is on the source's side of the minimum cut.
  bool reached(int node) const { return level_[node] != kNone; }

 private:
  struct Edge {
    int to, next;
    i64 room;
  };

  void find_levels();
  i64 send_blocking_flow(i64& work);

  std::vector<Edge> edges_;  // edge e and edge e ^ 1 are each other's reverse
  std::vector<int> first_, level_;
};

}  // namespace planner
