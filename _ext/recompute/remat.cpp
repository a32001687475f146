#include "recompute/remat.hpp"

#include <algorithm>
#include <chrono>

#include "recompute/anneal.hpp"
#include "recompute/checkpoint.hpp"
#include "recompute/cut.hpp"
#include "recompute/online_dtr.hpp"

namespace planner {
namespace {

using Clock = std::chrono::steady_clock;

constexpr i64 kCutWork = 30'000'000, kOnlineWork = 8'000'000;
constexpr std::size_t kEliteSize = 16;
constexpr double kNearEnough = 1.0005;  // times the cut's estimate of the least cost

// A small graph has few schedules to try. Past the middle range, work grows with the graph.
double default_work(const StorageGraph& model) {
  const double ops = model.finish();
  return std::clamp(ops * 6e4, std::min(ops * ops * 1.5e4 + 1e6, 7e8), 2.5e9);
}

// The repeats of `inner` in stages [first, last), and those of `outer` in the others.
std::vector<int> splice(const std::vector<int>& outer, const std::vector<int>& inner, int first,
                        int last) {
  const auto opening = [](const std::vector<int>& steps, int stage) {
    return stage ? std::ranges::find(steps, stage - 1) + 1 : steps.begin();
  };
  std::vector<int> steps(outer.begin(), opening(outer, first));
  steps.insert(steps.end(), opening(inner, first), opening(inner, last));
  steps.insert(steps.end(), opening(outer, last), outer.end());
  return steps;
}

class Search {
 public:
  Search(const StorageGraph& model, const RematGoal& goal)
      : model_(model), dice_(goal.seed), work_(default_work(model) * goal.effort) {
    settings_.budget = std::max(goal.budget, memory_floor(model).bytes);
    if (goal.time_limit) {
      const std::chrono::duration<double> limit(goal.time_limit);
      settings_.deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(limit);
    }
    consider({measured(model, model.recorded_steps())});
    if (fits()) return;
    cut_ = cut_at_peak(model, settings_.budget, kCutWork);
    consider({measured(model, cut_.under)});
    settings_.price = cut_.price;
    settings_.good_enough = cut_.least_cost * kNearEnough;
  }

  const Candidate& best() const { return elite_.front().schedule; }

  void consider(Column schedule) { consider({measured(model_, model_.without_views(schedule))}); }

  // Each run stops as soon as it is dearer than the best schedule, so these cost little.
  void consider_online(const Graph& graph) {
    for (Heuristic heuristic : {Heuristic::kEqClass, Heuristic::kMsps, Heuristic::kFull,
                                Heuristic::kLocal, Heuristic::kLru, Heuristic::kSize}) {
      if (settings_.finished_with(best())) return;
      const OnlineRun run = run_online(
          graph, model_,
          {heuristic, settings_.budget, fits() ? best().cost : kForever / 2, kOnlineWork});
      if (run.outcome == OnlineRun::Outcome::kDone) consider(run.schedule);
    }
  }

  // Runs until this share of the work is spent. `fresh` is the share of the runs that start from
  // the cut rather than from what has been found.
  void explore(double until_spent, double fresh) {
    while (spent_ < until_spent * work_ && !settings_.finished_with(best())) {
      const bool anew = !spent_ || (!fits() && spent_ < 0.15 * work_) || dice_.chance(fresh);
      const Priced start = pick_start(anew);
      settings_.work = pick_work();
      settings_.heat = fits() ? 0.3 * (1 << dice_.below(5)) : 3;
      settings_.softness = 0.2 * (1 << dice_.below(6));
      spent_ += settings_.work;
      consider(anneal(model_, start, settings_, dice_));
    }
  }

  // One run that takes all the work.
  void refine(std::vector<int> steps, double heat) {
    if (settings_.finished_with(best())) return;
    settings_.work = work_;
    settings_.heat = settings_.softness = heat;
    consider(anneal(model_, {{std::move(steps)}}, settings_, dice_));
  }

 private:
  bool fits() const { return best().peak <= settings_.budget; }

  void consider(Priced found) {
    const auto rank = [&](const Priced& each) { return each.schedule.rank(settings_.budget); };
    const auto place = std::ranges::lower_bound(elite_, rank(found), {}, rank);
    if (place != elite_.end() && rank(*place) == rank(found)) return;
    elite_.insert(place, std::move(found));
    if (elite_.size() > kEliteSize) elite_.pop_back();
  }

  Priced pick_start(bool fresh) {
    if (fresh) return {{dice_.chance(0.5) ? cut_.over : cut_.under}};
    Priced start = elite_.front();
    if (fits() && dice_.chance(0.8)) {
      // Two good schedules are often good in different stretches.
      start = elite_[dice_.below(elite_.size())];
      const auto& other = elite_[dice_.below(elite_.size())].schedule.steps;
      const int one = dice_.below(model_.ops.size() + 1), two = dice_.below(model_.ops.size() + 1);
      start.schedule.steps =
          splice(start.schedule.steps, other, std::min(one, two), std::max(one, two));
    }
    if (dice_.chance(0.5)) start.prices.clear();
    for (double& price : start.prices) price /= 2;
    return start;
  }

  // Many short runs and a few long ones. A budget that is still missed needs slow cooling.
  i64 pick_work() {
    const double shortest = 3000.0 * model_.finish() + std::min(3e6, work_ / 8);
    if (!spent_) return 1 + std::min(3 * shortest, 0.3 * work_);
    double work = shortest * (fits() ? 1 : 30);
    while (dice_.chance(0.3)) work *= 2;
    return 1 + std::min({work, 0.65 * work_, work_ - spent_});
  }

  const StorageGraph& model_;
  Dice dice_;
  double work_, spent_ = 0;
  Annealing settings_;
  CutSchedule cut_;
  std::vector<Priced> elite_;  // the best distinct schedules so far, best first
};

}  // namespace

std::vector<i64> remat(const Graph& graph, const StorageGraph& model, const RematGoal& goal,
                       const std::vector<Column>& rivals) {
  Search search(model, goal);
  search.explore(0.35, 0.8);
  for (Column schedule : rivals) search.consider(schedule);
  search.consider_online(graph);
  search.explore(1, 0.1);
  return model.with_views(search.best().steps);
}

std::vector<i64> adjust(const StorageGraph& model, const RematGoal& goal, Column schedule) {
  Search search(model, goal);
  search.refine(model.without_views(schedule), 0.3);
  return model.with_views(search.best().steps);
}

i64 least_reached(const StorageGraph& model) {
  Search search(model, {.budget = 0, .effort = 0.01});
  search.refine(checkpoint(model, 0).steps, 1);
  return search.best().peak;
}

}  // namespace planner
