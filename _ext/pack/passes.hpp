// The one-pass methods, in the order in which they are worth trying.
#pragma once

#include <vector>

#include "pack/layout.hpp"
#include "pack/skyline.hpp"

namespace planner::packing {

class Passes {
 public:
  Passes(const Instance& instance, Meter& meter)
      : instance_(instance), meter_(meter), skyline_(instance, meter) {}

  bool has_quick_pass() const;
  bool has_pass() const;
  void improve(Layout& best, i64 goal, i64 limit);

 private:
  int first_fit_passes() const;
  Offsets reweighted_pass(const Layout& best, i64 goal);
  void blame_overflow(const Offsets& offsets, i64 goal);

  const Instance& instance_;
  Meter& meter_;
  Skyline skyline_;
  std::vector<i64> weights_;  // for each column
  int made_ = 0;
};

}  // namespace planner::packing
