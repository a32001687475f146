// The orders in which one-pass methods prefer boxes.
#pragma once

#include <vector>

#include "pack/instance.hpp"

namespace planner::packing {

using Order = std::vector<i32>;  // every box, best first

enum class Ranking { kArea, kEarliest, kLongest, kLargest };

Order rank(const Instance& instance, Ranking ranking);

// Longest first, where a column counts for as much as its weight.
Order rank_by_weighted_length(const Instance& instance, const std::vector<i64>& weights);

}  // namespace planner::packing
