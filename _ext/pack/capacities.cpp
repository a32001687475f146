#include "pack/capacities.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

namespace planner::packing {
namespace {

// Each run takes the gap between the arena and the goal, halved this often, off the arena.
// The last asks for one unit less than the arena, which can prove that arena optimal.
constexpr int kHalvings[] = {0, 1, 0, 1, 0, 2, 0, 62};

// 1, 1, 2, 1, 1, 2, 4, ...: Luby's schedule of restarts, from index 1.
i64 luby(u64 index) {
  while (!std::has_single_bit(index + 1)) index -= std::bit_floor(index) - 1;
  return static_cast<i64>(index + 1) / 2;
}

}  // namespace

void CapacitySearch::improve(Layout& best, i64 goal, i64 limit) {
  const u64 round = runs_ / std::size(kHalvings) + 1;
  int halvings = kHalvings[runs_++ % std::size(kHalvings)];
  // One unit above a capacity that was refuted is no more likely to fit.
  if (halvings == 0 && goal == refuted_goal_) halvings = 1;
  const i64 capacity = best.arena - std::max<i64>((best.arena - goal) >> halvings, 1);
  const i64 conflicts = luby(round) * (8 + instance_.count() / 32);
  switch (search_.run({capacity, best.arena - 1, conflicts}, limit)) {
    case Search::Verdict::kPacked:
      best.keep_if_smaller(instance_, search_.offsets());
      break;
    case Search::Verdict::kImpossible:
      best.lower_bound = refuted_goal_ = capacity + 1;
      break;
    case Search::Verdict::kUnknown:
      break;
  }
}

}  // namespace planner::packing
