#pragma once

#include <vector>

#include "core/column.hpp"

namespace planner {

// Row numbers in rising order of `key`, ties in row order. A radix sort: O(n).
std::vector<i64> order_by(Column key);

// The same, by `key` and then by `tie_break`.
std::vector<i64> order_by(Column key, Column tie_break);

}  // namespace planner
