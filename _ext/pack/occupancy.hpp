// The addresses that are taken over time, without a list of the boxes that overlap.
#pragma once

#include <vector>

#include "pack/instance.hpp"
#include "pack/meter.hpp"

namespace planner::packing {

// A segment tree over columns whose nodes hold merged ranges of addresses.
class Occupancy {
 public:
  Occupancy(const Instance& instance, Meter& meter);

  // The lowest aligned offset, `from` or above, that is free for all of the box's life.
  i64 lowest_gap(const Box& box, i64 alignment, i64 from);
  void take(const Box& box, i64 offset);

  // Boxes in order of size jump about a tree that outgrows the cache. Given boxes that are due
  // soon, this fetches the nodes of the later one and the ranges of the sooner.
  void prefetch(const Box& sooner, const Box& later) const;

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

  template <class Visit>
  void each_covering_node(const Box& box, Visit visit) const;
  bool covers_peak(const Box& box) const {
    return box.start <= peak_column_ && peak_column_ < box.end;
  }
  void gather_cursors(const Box& box);
  static bool add(Ranges& ranges, Range range);

  Meter& meter_;
  i32 leaves_;
  std::vector<Node> nodes_;
  std::vector<bool> covers_some_box_;  // if not, no query reads the node's `sometime`
  // The boxes that are live at the peak interleave across many nodes, but together they are
  // nearly solid. One list of them lets a query clear them all in a few steps.
  i32 peak_column_;
  Ranges at_peak_;
  std::vector<Cursor> cursors_;
};

}  // namespace planner::packing
