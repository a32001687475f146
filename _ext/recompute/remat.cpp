#include "recompute/remat.hpp"

#include <algorithm>

#include "recompute/anneal.hpp"
#include "recompute/checkpoint.hpp"
#include "recompute/cut.hpp"
#include "recompute/online_dtr.hpp"

namespace planner {
namespace {

// Work is counted in units of about a nanosecond. The shares and chances were chosen together with
// the constants in anneal.cpp.

// Enough for the cut to converge on ten thousand operators; past that a rough price will do.
constexpr i64 kCutWork = 30'000'000;
// An online heuristic that needs more than this is thrashing, and would not win.
constexpr i64 kOnlineWork = 8'000'000;
// Enough schedules for splicing to find variety, and few enough that all of them are good.
constexpr std::size_t kEliteSize = 16;
// Times the cut's estimate of the least cost. Nobody could measure what is left to gain.
constexpr double kNearEnough = 1.0005;

// A small graph has few schedules, so its work grows with the square of its operators, up to what
// a user does not notice. A large one needs some moves for each operator, up to a few seconds.
constexpr double kLeastWork = 1e6, kWorkPerPairOfOps = 1.5e4, kUnnoticedWork = 7e8;
constexpr double kWorkPerOp = 6e4, kMostWork = 2.5e9;

// The first third of the work starts mostly from the cut, for variety, and only then meets the
// rivals, which would otherwise crowd the elite. The rest mostly improves on what it has.
constexpr double kOpeningShare = 0.35, kFreshInOpening = 0.8, kFreshLater = 0.1;
// Until something fits, a bad start is the likeliest cause, so this share of the work starts anew.
constexpr double kRestartShare = 0.15;
// Splicing finds most gains, and prices that are kept half of the time neither stick nor get lost.
constexpr double kSpliceChance = 0.8, kForgetPricesChance = 0.5;

// No one heat or softness suits every graph, so each run draws from a range of doublings. A budget
// that is still missed needs a hot run, and an adjustment must stay near its start.
constexpr double kLeastHeat = 0.3, kLeastSoftness = 0.2, kHeatUntilFit = 3, kHeatOnce = 1.5;
constexpr int kHeatDoublings = 5, kSoftnessDoublings = 6;

// The shortest useful run tries a few moves for each operator, and lets the prices settle.
constexpr double kRunWorkPerOp = 3000, kSettlingWork = 3e6;
// Most runs are the shortest, and each doubling is this likely. Fitting at all takes slow cooling.
constexpr double kDoublingChance = 0.3, kSlowerUntilFit = 30;
// As shares of all the work, so that there are always several runs.
constexpr double kLongestFirstRun = 0.3, kLongestRun = 0.65;

// Only a default budget depends on `least_reached`, so it must take no noticeable time.
constexpr double kQuickEffort = 0.01;

double default_work(const StorageGraph& model) {
  const double ops = model.finish();
  const double small = std::min(ops * ops * kWorkPerPairOfOps + kLeastWork, kUnnoticedWork);
  return std::clamp(ops * kWorkPerOp, small, kMostWork);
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

class RematSearch {
 public:
  RematSearch(const StorageGraph& model, const RematGoal& goal)
      : model_(model), random_(goal.seed), work_(default_work(model) * goal.effort) {
    settings_.budget = std::max(goal.budget, memory_floor(model).bytes);
    settings_.stop_after(goal.time_limit);
    consider({measured(model, model.recorded_steps())});
    if (fits()) return;
    cut_ = cut_at_peak(model, settings_.budget, kCutWork);
    consider({measured(model, cut_.under)});
    settings_.price = cut_.price;
    settings_.good_enough = cut_.least_cost * kNearEnough;
  }

  const Candidate& best() const { return elite_.front().schedule; }

  const CutSchedule& cut() const { return cut_; }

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
      const bool anew =
          !spent_ || (!fits() && spent_ < kRestartShare * work_) || random_.chance(fresh);
      const Priced start = pick_start(anew);
      settings_.work = pick_work();
      settings_.heat = fits() ? kLeastHeat * (1 << random_.below(kHeatDoublings)) : kHeatUntilFit;
      settings_.softness = kLeastSoftness * (1 << random_.below(kSoftnessDoublings));
      spent_ += settings_.work;
      consider(anneal(model_, start, settings_, random_));
    }
  }

  // One run that takes all the work.
  void refine(std::vector<int> steps, double heat) {
    if (settings_.finished_with(best())) return;
    settings_.work = work_;
    settings_.heat = settings_.softness = heat;
    consider(anneal(model_, {{std::move(steps)}}, settings_, random_));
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
    if (fresh) return {{random_.chance(0.5) ? cut_.over : cut_.under}};
    Priced start = elite_.front();
    if (fits() && random_.chance(kSpliceChance)) {
      // Two good schedules are often good in different stretches.
      start = elite_[random_.below(elite_.size())];
      const auto& other = elite_[random_.below(elite_.size())].schedule.steps;
      const int one = random_.below(model_.ops.size() + 1),
                two = random_.below(model_.ops.size() + 1);
      start.schedule.steps =
          splice(start.schedule.steps, other, std::min(one, two), std::max(one, two));
    }
    if (random_.chance(kForgetPricesChance)) start.prices.clear();
    for (double& price : start.prices) price /= 2;
    return start;
  }

  // Many short runs and a few long ones. A budget that is still missed needs slow cooling.
  i64 pick_work() {
    const double shortest = kRunWorkPerOp * model_.finish() + std::min(kSettlingWork, work_ / 8);
    if (!spent_) return 1 + std::min(3 * shortest, kLongestFirstRun * work_);
    double work = shortest * (fits() ? 1 : kSlowerUntilFit);
    while (random_.chance(kDoublingChance)) work *= 2;
    return 1 + std::min({work, kLongestRun * work_, work_ - spent_});
  }

  const StorageGraph& model_;
  Random random_;
  double work_, spent_ = 0;
  Annealing settings_;
  CutSchedule cut_;
  std::vector<Priced> elite_;  // the best distinct schedules so far, best first
};

}  // namespace

std::vector<i64> remat(const Graph& graph, const StorageGraph& model, const RematGoal& goal,
                       const std::vector<Column>& rivals) {
  RematSearch search(model, goal);
  search.explore(kOpeningShare, kFreshInOpening);
  for (Column schedule : rivals) search.consider(schedule);
  search.consider_online(graph);
  search.explore(1, kFreshLater);
  return model.with_views(search.best().steps);
}

std::vector<i64> remat_once(const StorageGraph& model, const RematGoal& goal) {
  RematSearch search(model, goal);
  search.refine(search.cut().under, kHeatOnce);
  return model.with_views(search.best().steps);
}

std::vector<i64> adjust(const StorageGraph& model, const RematGoal& goal, Column schedule) {
  RematSearch search(model, goal);
  search.refine(model.without_views(schedule), kLeastHeat);
  return model.with_views(search.best().steps);
}

i64 least_reached(const StorageGraph& model) {
  RematSearch search(model, {.budget = 0, .effort = kQuickEffort});
  search.refine(checkpoint(model, 0).steps, 1);
  return search.best().peak;
}

}  // namespace planner
