// The storages that the online DTR policy may evict, and the heuristics that choose among them.
#pragma once

#include <vector>

#include "core/column.hpp"
#include "recompute/random.hpp"

namespace planner {

enum class Heuristic { kFull, kEqClass, kLocal, kMsps, kLru, kSize, kRandom };

class EvictionPool {
 public:
  struct Storage {
    i64 size = 0;
    i64 cost = 0;   // of the operators that have made its tensors so far
    i64 stamp = 0;  // the clock at its last use
    bool resident = false;
    int place = kNone;  // in the list of candidates
    int counted = 0;    // its neighbours when it joined that list
    int group = kNone;  // of evicted neighbours, for eq-class
    i64 seen = 0;
    std::vector<int> parents, children;
  };

  EvictionPool(i64 storages, Heuristic heuristic, u64 seed)
      : storages_(storages), heuristic_(heuristic), random_(seed) {}

  Storage& operator[](i64 storage) { return storages_[storage]; }

  void announce(int storage);  // it is about to be computed for the first time
  void link(const std::vector<int>& parents, int child);
  void arrive(int storage);
  void evict(int storage);

  // The list of candidates keeps its order, which decides ties.
  void offer(int storage);
  void withdraw(int storage);
  int choose(i64 clock);  // kNone if there is no candidate

  i64 work = 0;          // candidates and neighbours looked at
  bool sampled = false;  // whether any choice looked at only some of the candidates

 private:
  struct Group {
    int parent;
    i64 total;
    i64 seen = 0;
  };

  double score(int storage, i64 clock, double best);
  i64 evicted_cost(int storage, std::vector<int> Storage::* side, double enough);
  i64 neighbouring_groups_cost(int storage);
  int root(int group);
  void compact();

  std::vector<Storage> storages_;
  std::vector<int> list_;  // with kNone where a candidate was withdrawn
  int candidates_ = 0;
  i64 neighbours_ = 0;  // of all the candidates
  std::vector<Group> groups_;
  std::vector<int> pending_;
  i64 searches_ = 0;
  Heuristic heuristic_;
  Random random_;
};

}  // namespace planner
