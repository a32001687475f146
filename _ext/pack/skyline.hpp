// One-pass packing from the bottom up, in O(n) memory and close to O(n log n) time.
#pragma once

#include "pack/puzzle.hpp"
#include "pack/span_tree.hpp"

namespace planner::packing {

// Takes a stretch of the outline that is lower than both its neighbours and lays on it the
// best-ranked box that lies inside it. If none does, the stretch rises to its lower neighbour.
Offsets fill_skyline(const Puzzle& puzzle, SpanTree& tree, const std::vector<i32>& ranks);

}  // namespace planner::packing
