// The exact search: whether an instance fits a given capacity.
#pragma once

#include <optional>
#include <vector>

#include "pack/chooser.hpp"

namespace planner::packing {

// Depth first: each step lays a box on a valley, or else refuses it. A failure jumps back over
// every step that played no part in it.
class Search {
 public:
  enum class Verdict { kPacked, kImpossible, kUnknown };

  // Each time that `conflicts` have been met, the capacity is loosened a little and the search
  // goes on from where it is, so a tight start still ends in a layout of at most `loosest`.
  struct Attempt {
    i64 capacity, loosest, conflicts;
  };

  // Whether the search's memory, which grows with boxes times columns, would be modest.
  static bool can_hold(const Instance& instance) {
    return i64{instance.count()} * instance.columns < 1 << 28;
  }

  Search(const Instance& instance, Meter& meter, u64 seed)
      : instance_(instance),
        meter_(meter),
        outline_(instance, meter),
        chooser_(instance, outline_, meter, seed) {}

  // Starts afresh with new preferences. kImpossible is a proof about `attempt.capacity`.
  Verdict run(const Attempt& attempt, i64 limit);

  Offsets offsets() const { return outline_.offsets(); }  // after kPacked

 private:
  struct Step {
    Move move;
    Outline::Mark before;
    Span cause;  // of the failures under this step so far
  };

  Step* jump_back();

  const Instance& instance_;
  Meter& meter_;
  Outline outline_;
  Chooser chooser_;
  std::vector<Step> path_;
};

}  // namespace planner::packing
