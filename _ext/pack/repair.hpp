// Repair around the peak, for instances that are too large to search whole.
#pragma once

#include <vector>

#include "pack/layout.hpp"
#include "pack/meter.hpp"
#include "pack/ranking.hpp"

namespace planner::packing {

// The core is the boxes that are live when memory is nearly full. It is packed as an instance of
// its own, and the other boxes are fitted around it. Each that overflows joins the core, with all
// that are live at its fullest moment. What the core cannot reach, the whole instance cannot.
class Repair {
 public:
  Repair(const Instance& instance, Meter& meter, const Layout& best, i64 goal);

  // False once the core is most of the instance.
  bool is_worthwhile() const;
  void improve(Layout& best, i64 goal, i64 limit);

 private:
  void grow_core(const Offsets& offsets, i64 line);
  void add_boxes_live_in(const std::vector<bool>& columns);

  const Instance& instance_;
  Meter& meter_;
  std::vector<i64> loads_;
  Order largest_first_;
  std::vector<bool> in_core_;
};

}  // namespace planner::packing
