// The published planners. Each returns one offset per block; none honours fixed offsets or a
// block's own alignment. docs/strategies.md states their rules.
#pragma once

#include <vector>

#include "core/blocks.hpp"

namespace planner {

std::vector<i64> place_naive(const Problem& problem);
std::vector<i64> place_sharing(const Problem& problem);
std::vector<i64> place_first_fit(const Problem& problem);

}  // namespace planner
