// nntrainer's first optimised planner. It honours neither fixed offsets nor a block's alignment.
#pragma once

#include <vector>

#include "core/blocks.hpp"

namespace planner {

// In order of (start, end): pop ended entries off the top of the stack, then reuse the highest
// ended entry of exactly the block's size, or else push. O(n log n).
std::vector<i64> place_pool_stack(const Problem& problem);

}  // namespace planner
