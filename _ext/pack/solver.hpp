// Shares the packer's work among the parts of a puzzle and the methods that improve them.
#pragma once

#include "pack/layout.hpp"
#include "pack/meter.hpp"

namespace planner::packing {

struct Task {
  i64 target;
  i64 work;              // beyond the quick passes, which are always made
  bool is_core = false;  // of a larger puzzle, whose repair has already rationed the work
};

Layout solve(const Puzzle& puzzle, const Task& task, Meter& meter);

}  // namespace planner::packing
