// The moves that the search tries. Each is made on trial, for the caller to judge.
#pragma once

#include <vector>

#include "recompute/editor.hpp"

namespace planner {

// Computed storages, or only those that can be remade, to draw from: large ones appear many times.
std::vector<int> storages_by_size(const StorageGraph& graph, bool remakeable);

class Moves {
 public:
  Moves(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure, Random& random);
  virtual ~Moves() = default;

  // Returns false, having edited nothing, if what it drew is impossible or unpromising.
  virtual bool try_one();

  // From now on, most moves are about what is held during this run. kNone spreads them evenly.
  virtual void aim_at(int run);

  // These are for moves that can also make steps wait. After the timeline has settled a trial,
  // `end_trial` is called; `rate` is how fast prices move in this round.
  virtual double stall_penalty_change() { return 0; }
  virtual void end_trial(bool /*committed*/) {}
  virtual void begin_round(double /*rate*/, double /*warmth*/) {}
  virtual i64 stall(bool /*exact*/) { return 0; }

 protected:
  bool evict();            // free a storage between two uses, and remake it for the second
  void hold(int run);      // remove a repeat, so that the earlier copy is held instead
  void exchange(int run);  // the same, and evict other storages in its place
  bool hoist(int run);     // run a repeat earlier

  bool evict_after(int storage, int event, bool regardless);
  int pick(const std::vector<int>& pool) { return pool[random_.below(pool.size())]; }
  int pick_repeat();
  int a_little_before(int run);

  const StorageGraph& graph_;
  Timeline& timeline_;
  const Pressure& pressure_;
  Random& random_;
  Editor editor_;
  std::vector<int> evictable_, aimed_;  // storages; the large ones appear many times
  struct Tickets {
    int storage, count;
  };
  std::vector<Tickets> tickets_;  // how often each storage is in `evictable_`
};

}  // namespace planner
