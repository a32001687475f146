// The addresses that are taken over time, without a list of the boxes that overlap.
#pragma once

#include <vector>

#include "pack/meter.hpp"
#include "pack/puzzle.hpp"

namespace planner::packing {

// A segment tree over columns whose nodes hold merged ranges of addresses.
class Occupancy {
 public:
  Occupancy(i32 columns, Meter& meter);

  // The lowest aligned offset, `from` or above, that is free for all of the box's life.
  i64 lowest_gap(const Box& box, i64 alignment, i64 from);
  void take(const Box& box, i64 offset);

 private:
  struct Range {
    i64 from, to;
  };
  using Ranges = std::vector<Range>;
  struct Node {
    Ranges throughout;  // of the boxes that cover this node's time but not its parent's
    Ranges sometime;    // of those boxes, and of all in the nodes below
  };
  struct Cursor {
    const Range *next, *stop;
  };

  static bool add(Ranges& ranges, Range range);

  Meter& meter_;
  i32 leaves_;
  std::vector<Node> nodes_;
  std::vector<Cursor> cursors_;
};

}  // namespace planner::packing
