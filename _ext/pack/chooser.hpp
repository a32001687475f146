// Which move the exact search tries next. It affects the search's speed, never its verdict.
#pragma once

#include <optional>
#include <random>
#include <vector>

#include "pack/tiling.hpp"

namespace planner::packing {

struct Move {
  Stretch valley;
  i32 box;      // kNone to raise the valley
  bool forced;  // no other move is left to try
};

// Takes the column that has the fewest ways to be filled and has failed most often, and there the
// box that leaves the least bare. Only exactly rounded operations are used, which give the same
// result on every machine.
class Chooser {
 public:
  Chooser(const Instance& instance, const Outline& outline, Meter& meter, u64 seed);

  void restart();
  void blame(i32 column) { blame_[column] += 1; }

  // Nothing once every box is placed.
  std::optional<Move> choose();

 private:
  i32 choose_box(const Stretch& valley, i32 column);

  const Instance& instance_;
  const Outline& outline_;
  Meter& meter_;
  std::mt19937_64 random_;
  Tiling tiling_;
  std::vector<double> blame_;  // for each column, its recent conflicts

  // No one taste suits every instance, so each run draws its own.
  std::vector<double> preference_;  // for each box
  double slack_weight_ = 0, wall_bonus_ = 0;

  std::vector<i32> ways_, candidates_;  // scratch
};

}  // namespace planner::packing
