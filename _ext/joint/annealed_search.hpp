// Simulated annealing over order, recomputation and the transfers of computed storages.
#pragma once

#include "joint/joint_moves.hpp"
#include "joint/search.hpp"
#include "recompute/anneal.hpp"

namespace planner {

// Each of the four searches needs its own object, made with the techniques that it uses. A search
// with more techniques goes on from those with fewer. Its `start` is remat's schedule.
class AnnealedSearch : public Search {
 public:
  AnnealedSearch(const Setting& setting, Shares techniques);

  Timetable reorder(const RematGoal& goal, const std::vector<i64>& eager);
  Timetable reorder_and_recompute(const RematGoal& goal, Column start,
                                  const AnnealedSearch& reordered);
  Timetable recompute_and_offload(const RematGoal& goal, Column start);
  Timetable use_all(const RematGoal& goal, const AnnealedSearch& on_device,
                    const AnnealedSearch& in_order);

  Timetable adjust(const RematGoal& goal) override;

  // Of the work, for `use_all`. It is 0 if that would not be enough for a run.
  static double share_left(const AnnealedSearch& on_device, const AnnealedSearch& in_order);

  bool offloads() const { return offloads_; }  // something can be, and may

 private:
  struct Run {
    Shares shares;
    double work;
    double heat = 1, softness = 1;
    double free_heat = 0.1;  // enough for an order to drift, without melting it
  };

  void aim_at(const RematGoal& goal);
  void begin(const RematGoal& goal, const Priced& start, const AnnealedSearch* earlier = nullptr);
  void go_on(auto share);
  Timetable result();
  double gain() const;
  bool is_finished() const { return settings_.finished_with(best_.schedule); }

  Run draw_run(double most_work);
  void run_from(const Priced& start, const Run& run);
  Priced annealed(const Priced& start, const Run& run);
  const Priced& better(const Priced& one, const Priced& other) const;

  Candidate edited(const std::vector<int>& steps, auto edit);
  Candidate measured_with_stall(const std::vector<int>& steps);
  Candidate filled(const std::vector<int>& steps);
  Priced offloaded_within_budget();
  Timetable timetable(const Candidate& found);

  const Setting& setting_;
  const StorageGraph recorded_;
  const JointModel model_;
  const bool offloads_;
  const Shares techniques_;
  Random random_{0};
  Annealing settings_;
  Priced start_, best_, last_;
  i64 carried_ = 0;     // by how much offloading alone lowers the recorded peak
  double promise_ = 0;  // the share of the excess bytes that a short run of reordering removes
  double most_ = 0, shortest_ = 0, adjustment_work_ = 0;
};

}  // namespace planner
