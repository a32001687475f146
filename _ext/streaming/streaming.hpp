// Transfers for a schedule that is chosen first. Unlike the annealing, this follows the true clock,
// so it serves where the link decides the step's time. docs/algorithms.md describes the method.
#pragma once

#include <memory>

#include "joint/search.hpp"
#include "streaming/working_graph.hpp"

namespace planner {

class StreamingSearch : public Search {
 public:
  // `order` has each operator once, and `sources` may live on the host.
  StreamingSearch(const Setting& setting, std::vector<i64> order, Column sources, bool recompute);

  Timetable search(const RematGoal& goal);
  Timetable adjust(const RematGoal& goal) override;

 private:
  struct Found {
    Timetable timetable;
    std::vector<i64> schedule;  // without the views that fetches need
    i64 aim = 0;                // what recomputation was to bring the working graph down to
  };

  void begin(const RematGoal& goal);
  int rounds(double share) const;
  Found streamed(std::vector<i64> schedule, int rounds);
  Found recomputed(i64 aim, double share);
  const Found& keep_better(Found& best, Found other) const;
  void search_aims();

  const Setting& setting_;
  const std::vector<i64> order_;
  const Column sources_;
  std::unique_ptr<WorkingGraph> working_;
  std::unique_ptr<StorageGraph> model_;  // of that
  RematGoal goal_;
  Deadline deadline_;
  Random random_{0};
  Found best_;
};

}  // namespace planner
