// The moves that the search tries. Each is made on trial, for the caller to judge.
#pragma once

#include <vector>

#include "recompute/editor.hpp"

namespace planner {

class Moves {
 public:
  Moves(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure, Dice& dice);

  // Returns false, having edited nothing, if what it drew is impossible or unpromising.
  bool try_one();

  // From now on, most moves are about what is held during this run. kNone spreads them evenly.
  void aim_at(int run);

 private:
  bool evict();            // free a storage between two uses, and remake it for the second
  void hold(int run);      // remove a repeat, so that the earlier copy is held instead
  void exchange(int run);  // the same, and evict other storages in its place
  bool hoist(int run);     // run a repeat earlier

  bool evict_after(int storage, int event, bool regardless);
  int pick(const std::vector<int>& pool) { return pool[dice_.below(pool.size())]; }
  int pick_repeat();
  int a_little_before(int run);

  const StorageGraph& graph_;
  Timeline& timeline_;
  const Pressure& pressure_;
  Dice& dice_;
  Editor editor_;
  std::vector<int> evictable_, aimed_;  // storages; the large ones appear many times
};

}  // namespace planner
