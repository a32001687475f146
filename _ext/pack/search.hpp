// The exact search: whether a puzzle fits a given capacity.
#pragma once

#include <optional>
#include <random>
#include <vector>

#include "pack/outline.hpp"

namespace planner::packing {

// Depth first. Each step takes the column that has the fewest ways to be filled and has failed
// most often, and either lays a box there or refuses it. A failure jumps back over every move that
// played no part in it.
class Search {
 public:
  enum class Verdict { kFits, kImpossible, kUnknown };

  // Whether the search's memory, which grows with boxes times columns, would be modest.
  static bool can_hold(const Puzzle& puzzle) {
    return i64{puzzle.count()} * puzzle.columns < 1 << 28;
  }

  Search(const Puzzle& puzzle, Meter& meter, u64 seed);

  // Starts again with new preferences, and gives up after so many conflicts or at `limit`.
  Verdict run(i64 capacity, i64 conflicts, i64 limit);

  Offsets offsets() const { return outline_.offsets(); }  // after kFits

 private:
  struct Move {
    Stretch valley;
    i32 box;      // kNone to raise the valley
    bool forced;  // no other move is left to try
  };
  struct Step {
    Move move;
    Outline::Mark before;
    Span cause;  // of the failures under this step so far
  };

  void draw_preferences();
  std::optional<Move> choose_move();
  i32 choose_box(const Stretch& valley, i32 column) const;
  Step* jump_back();

  const Puzzle& puzzle_;
  Meter& meter_;
  Outline outline_;
  std::mt19937_64 random_;
  std::vector<Step> path_;
  std::vector<double> blame_;       // for each column: its recent conflicts
  std::vector<double> preference_;  // for each box
  std::vector<i32> ways_;           // scratch
  double slack_weight_ = 0;
  double fit_ = 0;
  i64 capacity_ = 0;
};

}  // namespace planner::packing
