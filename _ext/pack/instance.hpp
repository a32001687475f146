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

  bool operator==(const Box&) const = default;
};

struct Rule {
  i64 fixed = kNone;
  i64 alignment = 1;

  bool operator==(const Rule&) const = default;
};

struct Instance {
  std::vector<Box> boxes;   // by start, and then longest and largest first
  std::vector<Rule> rules;  // one for each box, or none if no box has one
  i32 columns = 0;

  bool operator==(const Instance&) const = default;

  i32 count() const { return static_cast<i32>(boxes.size()); }
  bool constrained() const { return !rules.empty(); }
  Rule rule(i32 box) const { return constrained() ? rules[box] : Rule{}; }

  std::vector<i64> loads() const;  // the bytes that are live in each column
  i64 lower_bound() const;
  i64 top(const Offsets& offsets) const;
};

// An instance, and how it maps back to the rows that it was made from.
struct Compressed {
  Instance instance;
  std::vector<i32> rows;  // one for each box; an empty row has no box
  i64 unit = 1;           // the bytes in one unit of size or offset

  void copy_back(const Offsets& offsets, Offsets& by_row) const;
};

// A column opens only at a birth that follows a death, which leaves every conflict as it was.
// Sizes are divided by their greatest common divisor.
Compressed compress(const Problem& problem);
Compressed compress(const Instance& instance, const std::vector<bool>& chosen);

}  // namespace planner::packing
