// For long traces of many steps, which only their long-lived boxes hold together.
#pragma once

#include <optional>

#include "pack/instance.hpp"
#include "pack/meter.hpp"

namespace planner::packing {

// Stacks at the bottom every box that lives for most of the time, such as optimizer state, and
// packs the rest above. Gives nothing unless that leaves `goal` within reach and splits the rest.
std::optional<Offsets> pack_above_long_lived(const Instance& instance, i64 goal, i64 work,
                                             Meter& meter);

}  // namespace planner::packing
