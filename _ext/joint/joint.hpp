// One search over order, recomputation and transfers. docs/joint.md describes the method.
#pragma once

#include <memory>

#include "joint/floor.hpp"
#include "recompute/remat.hpp"

namespace planner {

struct Timetable {
  std::vector<i64> schedule;
  std::vector<i64> transfers;  // the fields of each Transfer, in the order of issue
};

struct Techniques {
  bool reorder = true, recompute = true;
  i64 link_bytes_per_second = 0;  // 0 allows no transfers
  i64 host_budget = kForever;
};

class JointSearch {
 public:
  JointSearch(const Graph& graph, i64 unit, const Techniques& techniques);
  ~JointSearch();

  // The best that it finds, which may be over budget. `start` is in the recorded order.
  Timetable search(const RematGoal& goal, Column start);

  // A shorter search that stays near the result of `search`, for a budget a little lower. The
  // goal's effort plays no part: the work is a share of what `search` took.
  Timetable adjust(const RematGoal& goal);

  i64 work() const;  // counted so far

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace planner
