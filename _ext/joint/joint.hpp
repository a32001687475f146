// The searches over order, recomputation and transfers. docs/algorithms.md describes the method.
//
// Each search uses some of the techniques, and gives the same answer whichever others are allowed.
// All that are allowed run, so allowing one more technique only adds answers.
#pragma once

#include <memory>
#include <vector>

#include "joint/search.hpp"

namespace planner {

struct Techniques {
  bool reorder = true, recompute = true;
  Column sources;                     // those that may live on the host
  i64 first_of_optimizer = kForever;  // the operator from which `eager_order` moves them up
};

class JointSearch {
 public:
  JointSearch(const Setting& setting, const Techniques& techniques)
      : setting_(setting), techniques_(techniques) {}

  // The answer of each search, which may be over budget. `start` is in the recorded order.
  std::vector<Timetable> search(const RematGoal& goal, Column start);

  // What the search behind one of those answers finds for a budget a little lower.
  Timetable adjust(int answer, const RematGoal& goal) { return searches_.at(answer)->adjust(goal); }

  i64 work() const;  // counted so far

 private:
  template <class Kind>
  Kind& add(auto... arguments);

  const Setting setting_;
  const Techniques techniques_;
  std::vector<std::unique_ptr<Search>> searches_;
};

}  // namespace planner
