// One-pass packing from the bottom up, in O(n) memory and close to O(n log n) time.
#pragma once

#include "pack/obstacles.hpp"
#include "pack/span_tree.hpp"

namespace planner::packing {

// Takes a stretch of the outline that is lower than both its neighbours and lays on it the
// best-ranked box that lies inside it. If none does, the stretch rises to its lower neighbour.
class Skyline {
 public:
  Skyline(const Instance& instance, Meter& meter)
      : instance_(instance), meter_(meter), tree_(instance), obstacles_(instance, meter) {}

  Offsets fill(const Order& order);

 private:
  const Instance& instance_;
  Meter& meter_;
  SpanTree tree_;
  Obstacles obstacles_;
};

}  // namespace planner::packing
