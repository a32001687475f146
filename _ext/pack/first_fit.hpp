// Placing boxes one at a time, each in the lowest gap that stays free for its whole life.
#pragma once

#include "pack/meter.hpp"
#include "pack/ranking.hpp"

namespace planner::packing {

// Every fixed box at its offset, and kNone for the others.
Offsets only_fixed(const Instance& instance);

// Places the boxes whose offset is kNone around those that have one.
// Returns false if it gave up because the meter passed `limit`.
bool fit_in_order(const Instance& instance, const Order& order, Offsets& offsets, Meter& meter,
                  i64 limit);

}  // namespace planner::packing
