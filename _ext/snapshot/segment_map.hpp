// The memory that an allocator holds from the driver, by address.
#pragma once

#include <map>
#include <vector>

#include "core/column.hpp"

namespace planner {

inline constexpr i64 kMiB = 1 << 20;

// Six int64 values, so that a vector of them is a NumPy table.
struct Segment {
  i64 address, size, stream, pool, small, expandable;

  i64 end() const { return address + size; }
};

class SegmentMap {
 public:
  // Replaces whatever it overlaps. An expandable range joins its neighbours.
  void add(Segment segment);
  // Returns the bytes of the range that were held.
  i64 remove(i64 address, i64 size);
  Segment* containing(i64 address);
  std::vector<Segment> segments() const;

 private:
  std::map<i64, Segment> by_address_;
};

}  // namespace planner
