// Takes an instance apart at no loss.
#pragma once

#include <vector>

#include "pack/instance.hpp"

namespace planner::packing {

// A run of boxes that can be packed on its own, above `base`.
struct Part {
  i32 first, count;
  i64 base;
};

// Splits wherever no box crosses from one column to the next. A box that spans all of its piece
// goes to the bottom of it, which may split the piece again. Sets the offsets of those boxes, and
// returns what is left. O(n).
std::vector<Part> peel_and_split(const Instance& instance, Offsets& offsets);

Instance extract(const Instance& instance, const Part& part);

}  // namespace planner::packing
