// Finds the best-ranked box whose lifetime lies inside a stretch of time.
#pragma once

#include <limits>
#include <vector>

#include "pack/ranking.hpp"

namespace planner::packing {

// A k-d tree on (start, end). Each node knows the best rank and the bounds of what is left in it.
class SpanTree {
 public:
  static constexpr i32 kNoRank = std::numeric_limits<i32>::max();

  explicit SpanTree(const Instance& instance);

  // Puts every box back.
  void fill(const Order& order);

  // Removes and returns the best box inside [start, end), or kNone.
  i32 take_best(i32 start, i32 end);

 private:
  static constexpr i32 kLeafSize = 8;

  struct Point {
    i32 start, end, rank, box;
  };
  struct Node {
    i32 rank, best;  // of the best point, and its position
    i32 best_start, best_end;
    i32 latest_start, earliest_end;

    bool operator==(const Node&) const = default;
  };

  Node summary_of_leaf(i32 leaf) const;
  Node summary_of_children(i32 node) const;

  i32 leaves_;
  std::vector<Point> points_;
  std::vector<Node> nodes_;
};

}  // namespace planner::packing
