#include "pack/first_fit.hpp"

#include "pack/occupancy.hpp"

namespace planner::packing {

Offsets only_fixed(const Instance& instance) {
  Offsets offsets(instance.count());
  for (i32 box = 0; box < instance.count(); ++box) offsets[box] = instance.rule(box).fixed;
  return offsets;
}

bool fit_in_order(const Instance& instance, const Order& order, Offsets& offsets, Meter& meter,
                  i64 limit) {
  Occupancy occupancy(instance, meter);
  for (i32 box = 0; box < instance.count(); ++box) {
    if (offsets[box] != kNone) occupancy.take(instance.boxes[box], offsets[box]);
  }
  for (std::size_t next = 0; next < order.size(); ++next) {
    const i32 box = order[next];
    if (next + 3 < order.size()) {
      __builtin_prefetch(&instance.boxes[order[next + 3]]);
      occupancy.prefetch(instance.boxes[order[next + 1]], instance.boxes[order[next + 2]]);
    }
    if (offsets[box] != kNone) continue;
    if (meter.past(limit)) return false;
    offsets[box] = occupancy.lowest_gap(instance.boxes[box], instance.rule(box).alignment, 0);
    occupancy.take(instance.boxes[box], offsets[box]);
  }
  return true;
}

}  // namespace planner::packing
