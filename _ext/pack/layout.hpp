// The best that is known about an instance, which each stage of the packer tries to improve.
#pragma once

#include <utility>

#include "pack/instance.hpp"

namespace planner::packing {

struct Layout {
  Offsets offsets;
  i64 arena = kForever;
  i64 lower_bound = 0;

  void keep_if_smaller(const Instance& instance, Offsets other) {
    const i64 top = instance.top(other);
    if (top >= arena) return;
    arena = top;
    offsets = std::move(other);
  }
};

}  // namespace planner::packing
