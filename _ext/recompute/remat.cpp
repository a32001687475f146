#include "recompute/remat.hpp"

#include <algorithm>

#include "recompute/anneal.hpp"
#include "recompute/checkpoint.hpp"
#include "recompute/cut.hpp"
#include "recompute/online_dtr.hpp"

namespace planner {
namespace {

using Clock = std::chrono::steady_clock;

constexpr i64 kCutWork = 30'000'000, kOnlineWork = 8'000'000;
constexpr double kNearEnough = 1.0005;  // times the cut's estimate of the least cost

// A small graph has few schedules to try. Past the middle range, work grows with the graph.
i64 default_work(const StorageGraph& model) {
  const double ops = model.finish();
  return std::clamp(ops * 6e4, std::min(ops * ops * 1e4 + 1e6, 6e8), 4e9);
}

class Search {
 public:
  Search(const StorageGraph& model, const RematGoal& goal) : model_(model), dice_(goal.seed) {
    settings_.budget = std::max(goal.budget, memory_floor(model).bytes);
    if (goal.time_limit) {
      settings_.deadline = Clock::now() + std::chrono::microseconds(i64(goal.time_limit * 1e6));
    }
    work_ = default_work(model) * goal.effort;
    consider(measured(model, model.recorded_steps()));
    if (fits()) return;
    i64 cut_work = kCutWork;
    cut_ = cut_at_peak(model, settings_.budget, cut_work);
    consider(measured(model, cut_.under));
    settings_.price = cut_.price;
    settings_.good_enough = cut_.least_cost * kNearEnough;
  }

  i64 peak() const { return best_.peak; }
  bool fits() const { return best_.peak <= settings_.budget; }
  bool finished() const {
    return (fits() && best_.cost <= settings_.good_enough) || Clock::now() >= settings_.deadline;
  }
  std::vector<i64> schedule() const { return model_.with_views(best_.steps); }

  void consider(Candidate candidate) {
    if (candidate.rank(settings_.budget) < best_.rank(settings_.budget))
      best_ = std::move(candidate);
  }
  void consider(Column schedule) { consider(measured(model_, model_.without_views(schedule))); }

  // Each run stops as soon as it is dearer than the best schedule, so these cost little.
  void consider_online(const Graph& graph) {
    for (Heuristic heuristic : {Heuristic::kEqClass, Heuristic::kMsps, Heuristic::kFull,
                                Heuristic::kLocal, Heuristic::kLru, Heuristic::kSize}) {
      if (finished()) return;
      const OnlineRun run =
          run_online(graph, model_,
                     {heuristic, settings_.budget, fits() ? best_.cost : kForever, kOnlineWork});
      if (run.outcome == OnlineRun::Outcome::kDone) consider(run.schedule);
    }
  }

  // Many short runs and a few long ones, each at its own heat. `fresh` is the share of them that
  // starts from the cut rather than from the best schedule.
  void explore(double share, double fresh) {
    double left = work_ * share;
    const double shortest = 5000 * model_.finish() + 4e6;
    while (left > 0 && !finished()) {
      double work = shortest * (fits() ? 1 : 4);
      while (dice_.chance(0.3)) work *= 2;
      if (2 * work > left) work = left;
      left -= work;
      settings_.work = work;
      settings_.heat = 0.3 * (1 << dice_.below(5));
      settings_.softness = 0.25 * (1 << dice_.below(6));
      Priced start{best_};
      const bool anew = dice_.chance(fresh) || !explored_;
      if (anew) {
        start.schedule.steps = dice_.chance(0.5) ? cut_.over : cut_.under;
      } else if (dice_.chance(0.5)) {
        start.prices = prices_;
        for (double& price : start.prices) price *= 0.5;
      }
      explored_ = true;
      Priced result = anneal(model_, start, settings_, dice_);
      if (result.schedule.rank(settings_.budget) < best_.rank(settings_.budget))
        prices_ = result.prices;
      consider(std::move(result.schedule));
    }
  }

  void anneal_from(std::vector<int> start, double heat) {
    if (finished()) return;
    settings_.work = work_;
    settings_.heat = settings_.softness = heat;
    consider(anneal(model_, {{std::move(start)}}, settings_, dice_).schedule);
  }

 private:
  const StorageGraph& model_;
  Dice dice_;
  Annealing settings_;
  double work_;
  CutSchedule cut_;
  Candidate best_;
  std::vector<double> prices_;
  bool explored_ = false;
};

}  // namespace

std::vector<i64> remat(const Graph& graph, const StorageGraph& model, const RematGoal& goal,
                       const std::vector<Column>& rivals) {
  Search search(model, goal);
  search.explore(0.35, 0.8);
  for (Column schedule : rivals) search.consider(schedule);
  search.consider_online(graph);
  search.explore(1 - 0.35, 0.2);
  return search.schedule();
}

std::vector<i64> adjust(const StorageGraph& model, const RematGoal& goal, Column schedule) {
  Search search(model, goal);
  search.anneal_from(model.without_views(schedule), 0.3);
  return search.schedule();
}

i64 least_reached(const StorageGraph& model) {
  Search search(model, {.budget = 0, .effort = 0.01});
  search.anneal_from(checkpoint(model, 0).steps, 1);
  return search.peak();
}

}  // namespace planner
