// Moves runs earlier or later, taking along the runs that they may not pass.
#pragma once

#include <vector>

#include "joint/precedence.hpp"
#include "recompute/pressure.hpp"
#include "recompute/random.hpp"

namespace planner {

class Shifter {
 public:
  Shifter(const StorageGraph& graph, const Precedence& precedence, Timeline& timeline,
          const Pressure& pressure, Random& random)
      : graph_(graph),
        precedence_(precedence),
        timeline_(timeline),
        pressure_(pressure),
        random_(random) {}

  // Moves a run some way, with at least `companions` of the runs that stand in its way. Returns
  // false, having edited nothing, if there is no room or memory is plentiful there.
  bool shift(int run, bool later, int companions);

  // Moves a run alone to just before another, or as near to that as it may go.
  bool move_towards(int run, int before);

  // If nothing uses a first run until a repeat of it, that repeat becomes the first run.
  void drop_unused_first_run(int op, int repeat);

 private:
  void for_each_obstacle(int run, bool later, auto visit);
  int nearest_obstacle(int run, bool later, int ignored = kNone);
  int place_between(int after, int before);

  const StorageGraph& graph_;
  const Precedence& precedence_;
  Timeline& timeline_;
  const Pressure& pressure_;
  Random& random_;
  std::vector<int> group_, obstacles_;
};

}  // namespace planner
