// A packing problem with its time compressed, which is what every stage of the packer works on.
#pragma once

#include <cstdint>
#include <vector>

#include "core/blocks.hpp"

namespace planner::packing {

using i32 = std::int32_t;
using Offsets = std::vector<i64>;

struct Box {
  i32 start, end;  // half-open, in columns
  i64 size;        // above 0
};

struct Puzzle {
  std::vector<Box> boxes;
  i32 columns = 0;

  i32 count() const { return static_cast<i32>(boxes.size()); }
  std::vector<i64> loads() const;  // the bytes that are live in each column
  i64 top(const Offsets& offsets) const;
};

// The blocks that hold bytes, in order of start. `blocks` receives the block of each box.
// A column opens only at a birth that follows a death, which leaves every conflict as it was.
Puzzle compress(const Problem& problem, std::vector<i32>& blocks);

}  // namespace planner::packing
