// The edits that the search tries. Each is made on trial, for the caller to judge.
#pragma once

#include <vector>

#include "recompute/pressure.hpp"
#include "recompute/random.hpp"
#include "recompute/timeline.hpp"

namespace planner {

class Moves {
 public:
  Moves(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure, Dice& dice);

  bool try_one();
  // Each returns false, having edited nothing, if what it drew is impossible or unpromising.
  bool evict();     // free a storage between two uses, and remake it for the second
  bool hold();      // remove a repeat, so that the earlier copy is held instead
  bool hoist();     // run a repeat earlier
  bool exchange();  // hold one storage and evict others in its place

 private:
  struct Step {
    int op;
    int replaces;  // a later repeat of the operator, or kNone
  };

  bool evict_after(int storage, int event, bool regardless);

  void begin_plan(int target);
  double plan_inputs(int op, double limit);
  double plan_storage(int storage, double limit);
  void abandon_plan_from(std::size_t step);
  void apply_plan();

  int insert(int op, int before);
  void erase(int run);
  void suspect(int run);
  int first_reader(int run) const;
  void tidy(bool postpone);

  const StorageGraph& graph_;
  Timeline& timeline_;
  const Pressure& pressure_;
  Dice& dice_;
  std::vector<int> evictable_;
  std::vector<int> unread_;  // what the repeats erased by this move used to read

  std::vector<Step> plan_;  // repeats to put before `target_`, in order
  std::vector<char> planned_;
  int target_ = 0, visits_left_ = 0;
  double price_noise_ = 1;
  std::vector<std::pair<int, int>> suspects_;  // a heap of (operator, repeat that lost a reader)
};

}  // namespace planner
