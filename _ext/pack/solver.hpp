// Shares the packer's work among the parts of an instance and the methods that improve them.
#pragma once

#include "pack/layout.hpp"
#include "pack/meter.hpp"

namespace planner::packing {

// The packer calls itself on less than the whole instance. Each scope can only lead to a later one.
enum class Scope { kWhole, kAboveLongLived, kCore };

struct Task {
  i64 target;
  i64 work;  // beyond the quick passes, which are always made
  Scope scope = Scope::kWhole;
};

// Takes the instance in order to free it once it is in pieces.
Layout solve(Instance instance, const Task& task, Meter& meter);

}  // namespace planner::packing
