#include "joint/annealed_search.hpp"

#include <algorithm>
#include <cmath>

#include "joint/floor.hpp"

namespace planner {
namespace {

// Work is counted in units of about two nanoseconds.

// Enough for the cut to converge on ten thousand operators; past that a rough price will do.
constexpr i64 kCutWork = 30'000'000;
// A small graph has few schedules, so its work grows with the square of its operators. The most is
// about two seconds, which with remat's own keeps a plan under five.
constexpr double kLeastWork = 2e6, kWorkPerPairOfOps = 4e4, kMostWork = 8e8;
// With this many operators a unit of work takes twice as long, so there are half as many.
constexpr double kOpsBeyondCache = 70'000;
// The shortest useful run tries a few moves for each operator, and lets the prices settle.
constexpr double kRunWorkPerOp = 2000, kSettlingWork = 1.5e7;
// Most training steps leave reordering a percent or two to gain, and two short runs show that. The
// search goes on in proportion to what they find, and takes all its work at this share of the cost.
constexpr double kGainWorthAllWork = 0.25;
// It is spent by those two runs at the default effort, and lets a higher effort search on.
constexpr double kLeastShare = 0.04;
// Less than this share of the cost is not worth a plan that fewer programs can follow.
constexpr double kNegligibleGain = 0.002;
// Of the step's own time. Nobody could measure what is left to gain.
constexpr double kNegligibleOverhead = 2e-5;
// Of the work that the search took. Up to eight adjustments follow it.
constexpr double kAdjustmentShare = 0.025;
// One that misses its limit ends the packing, and all that was gained would be lost, so it is tried
// again with more heat.
constexpr int kAdjustmentRetries = 2;
constexpr double kRetryHeat = 3;

// No one setting suits every graph, so each run draws from a range of doublings.
constexpr double kLeastHeat = 0.3, kLeastSoftness = 0.2;
constexpr int kHeatDoublings = 5;
constexpr int kSoftnessDoublings = 4;
// Most runs are short, and each doubling is this likely. Fitting at all takes slow cooling.
constexpr double kDoublingChance = 0.6;
constexpr double kUsualRun = 4, kSlowerUntilFit = 2;  // the first in times the shortest
// With a link, one long and hot run gained more on the DTR logs than many short ones.
constexpr double kHotShare = 0.4, kHotRun = 3;
// The shares of the work that searches with fewer techniques may take. The rest is for the search
// that goes on from them.
constexpr double kReorderShare = 0.3, kInOrderShare = 0.6, kAllShares = 1.2;
// The best schedule can be a trap, so this share of the runs goes on from the last result instead.
constexpr double kWanderChance = 0.3;

JointModel model_of(const Setting& setting, StorageGraph model, Shares techniques) {
  const Graph& graph = setting.graph;
  model.may_reorder = techniques.reorder;
  Precedence precedence(graph, model);  // as with repeats, so that a search with them can go on
  for (int op = 0; op < model.finish() && !techniques.recompute; ++op)
    model.ops[op].last_stage = op;
  LinkTerms link{.bytes = {}, .host_budget = setting.host_budget};
  for (i64 b = 0; b < graph.buffers() && techniques.offload; ++b) {
    link.nanoseconds_per_byte = 1e9 / setting.link_bytes_per_second;
    link.bytes.push_back(graph.size[b]);
    const auto& storage = model.storages[b];
    const bool is_read = storage.producer != kNone && storage.last_use > storage.born;
    if (is_read && storage.size && storage.views_follow && graph.size[b] <= link.host_budget) {
      model.allow_transfer(b);
    }
  }
  return {std::move(model), std::move(precedence), std::move(link)};
}

}  // namespace

AnnealedSearch::AnnealedSearch(const Setting& setting, Shares techniques)
    : setting_(setting),
      recorded_(setting.graph, setting.unit),
      model_(model_of(setting, recorded_, techniques)),
      offloads_(model_.graph.ops.size() > recorded_.ops.size()),
      techniques_(techniques) {}

// Applies `edit` to the transfers of some steps.
Candidate AnnealedSearch::edited(const std::vector<int>& steps, auto edit) {
  Timeline timeline(model_.graph, steps);
  Link link(model_.graph, model_.link, timeline);
  Offloader offloader(model_.graph, timeline, link, settings_.budget);
  edit(offloader);
  link.set_clocks();
  work_ += timeline.work;
  const i64 stall = std::min(link.stall(), kMostStall);
  return {timeline.steps(), timeline.peak(), timeline.cost() + stall};
}

// Until the work is spent, of which it may have `share()`.
void AnnealedSearch::go_on(auto share) {
  while (!is_finished()) {
    const double left = most_ * share() - work_;
    if (left <= shortest_) break;
    run_from(random_.chance(kWanderChance) ? last_ : best_, draw_run(left));
  }
}

Timetable AnnealedSearch::reorder(const RematGoal& goal, const std::vector<i64>& eager) {
  begin(goal, {measured(recorded_, recorded_.recorded_steps())});
  if (!std::ranges::is_sorted(eager)) {
    std::vector<int> steps(eager.begin(), eager.end());
    steps.push_back(recorded_.finish());
    best_ = better(best_, {measured_with_stall(steps)});
  }
  run_from(best_, {techniques_, shortest_});
  const i64 peak = start_.schedule.peak;
  promise_ =
      static_cast<double>(peak - best_.schedule.peak) / std::max<i64>(peak - settings_.budget, 1);
  go_on([&] { return std::max(kReorderShare * promise_ * promise_, kLeastShare / 2); });
  return result();
}

Timetable AnnealedSearch::reorder_and_recompute(const RematGoal& goal, Column start,
                                                const AnnealedSearch& reordered) {
  begin(goal, {measured_with_stall(model_.graph.without_views(start))}, &reordered);
  const double promise = reordered.promise_;
  last_ = reordered.best_;
  best_ = better(best_, last_);
  if (promise > kGainWorthAllWork / 2) run_from(last_, {techniques_, kUsualRun * shortest_});
  run_from(best_, {techniques_, shortest_});
  go_on(
      [&] { return std::clamp(std::max(promise, gain()) / kGainWorthAllWork, kLeastShare, 1.0); });
  return result();
}

Timetable AnnealedSearch::recompute_and_offload(const RematGoal& goal, Column start) {
  begin(goal, {measured_with_stall(model_.graph.without_views(start))});
  if (is_finished()) return result();
  const std::vector<int> plain = recorded_.recorded_steps();
  Priced offloaded{filled(plain)};
  carried_ = std::ranges::max(recorded_.loads(plain)) - offloaded.schedule.peak;
  if (offloaded.schedule.peak > settings_.budget)
    offloaded = better(offloaded, offloaded_within_budget());
  best_ = better(best_, offloaded);
  // A cool run makes it fit, if need be. A hot one then chooses anew what travels.
  if (offloaded.schedule.peak > settings_.budget) {
    run_from(offloaded, {techniques_, kUsualRun * shortest_, 2 * kLeastHeat, 2 * kLeastSoftness});
    offloaded = last_;
  }
  const double hot = std::min(kHotShare * most_, most_ - work_);
  if (hot > shortest_) run_from(offloaded, {techniques_, hot, kHotRun, 1, 1});
  go_on([] { return kInOrderShare; });
  return result();
}

double AnnealedSearch::share_left(const AnnealedSearch& on_device, const AnnealedSearch& in_order) {
  // Where reordering took much work it is what matters, so some is left for it in any case.
  const double reordering = on_device.work_ / on_device.most_;
  const double left = std::max(kAllShares - reordering - in_order.work_ / in_order.most_,
                               kReorderShare * reordering);
  return left * in_order.most_ > in_order.shortest_ ? left : 0;
}

Timetable AnnealedSearch::use_all(const RematGoal& goal, const AnnealedSearch& on_device,
                                  const AnnealedSearch& in_order) {
  begin(goal, in_order.better(in_order.best_, on_device.best_), &in_order);
  carried_ = in_order.carried_;
  last_ = in_order.last_;
  go_on([&] { return share_left(on_device, in_order); });
  Timetable found = result();
  adjustment_work_ = std::max(adjustment_work_, in_order.adjustment_work_);
  return found;
}

Timetable AnnealedSearch::adjust(const RematGoal& goal) {
  aim_at(goal);
  Run run{techniques_, adjustment_work_, kLeastHeat, kLeastHeat};
  Priced found = annealed(best_, run);
  const auto misses = [&] {
    return found.schedule.peak > settings_.budget && !settings_.is_late();
  };
  if (misses() && offloads_) found = better(found, offloaded_within_budget());
  for (int again = 0; again < kAdjustmentRetries && misses(); ++again) {
    run.heat = run.softness *= kRetryHeat;
    found = annealed(found, run);
  }
  return timetable(found.schedule);
}

void AnnealedSearch::aim_at(const RematGoal& goal) {
  random_ = Random(goal.seed);
  settings_.budget = std::max(goal.budget, operand_floor(setting_.graph, recorded_, false).bytes);
  settings_.stop_after(goal.time_limit);
  settings_.long_schedule = 0;
  double cost = 0;
  for (int op = 0; op < recorded_.finish(); ++op) cost += recorded_.ops[op].cost;
  settings_.good_enough = kNegligibleOverhead * cost;
}

void AnnealedSearch::begin(const RematGoal& goal, const Priced& start,
                           const AnnealedSearch* earlier) {
  aim_at(goal);
  start_ = best_ = last_ = start;
  const double ops = recorded_.finish();
  most_ = 1 + goal.effort * std::min(kLeastWork + kWorkPerPairOfOps * ops * ops,
                                     kMostWork / (1 + ops / kOpsBeyondCache));
  shortest_ = std::min(kSettlingWork + kRunWorkPerOp * ops, most_ / (2 * kUsualRun));
  settings_.price =
      earlier ? earlier->settings_.price : cut_at_peak(recorded_, settings_.budget, kCutWork).price;
}

double AnnealedSearch::gain() const {
  const Candidate& start = start_.schedule;
  const bool both_fit = start.peak <= settings_.budget && start.cost;
  return both_fit ? 1 - static_cast<double>(best_.schedule.cost) / start.cost : 1;
}

Timetable AnnealedSearch::result() {
  adjustment_work_ = kAdjustmentShare * std::min<double>(work_, most_) + shortest_ / 4;
  return timetable((gain() < kNegligibleGain ? start_ : best_).schedule);
}

AnnealedSearch::Run AnnealedSearch::draw_run(double most_work) {
  const auto doubled = [&](double least, int doublings) {
    return least * (1 << random_.below(doublings));
  };
  Run run{techniques_, kUsualRun * shortest_, doubled(kLeastHeat, kHeatDoublings),
          doubled(kLeastSoftness, kSoftnessDoublings)};
  if (best_.schedule.peak > settings_.budget) run.work *= kSlowerUntilFit;
  while (random_.chance(kDoublingChance)) run.work *= 2;
  run.work = std::min(run.work, most_work);
  run.free_heat = 0.5 * random_.below(3) * random_.uniform();
  // Beside a link, the order matters less and costs as much to search.
  run.shares.reorder *= doubled(offloads_ ? 0.125 : 0.5, 3);
  return run;
}

void AnnealedSearch::run_from(const Priced& start, const Run& run) {
  if (is_finished()) return;
  last_ = annealed(start, run);
  best_ = better(best_, last_);
}

Priced AnnealedSearch::annealed(const Priced& start, const Run& run) {
  settings_.work = 1 + run.work;
  settings_.heat = run.heat;
  settings_.softness = run.softness;
  settings_.free_heat = run.free_heat;
  settings_.moves = [&](Timeline& timeline, const Pressure& pressure) {
    return std::make_unique<JointMoves>(model_, timeline, pressure, random_, run.shares,
                                        settings_.budget, settings_.price);
  };
  work_ += settings_.work;
  return anneal(model_.graph, start, settings_, random_);
}

const Priced& AnnealedSearch::better(const Priced& one, const Priced& other) const {
  return other.schedule.rank(settings_.budget) < one.schedule.rank(settings_.budget) ? other : one;
}

Candidate AnnealedSearch::measured_with_stall(const std::vector<int>& steps) {
  return edited(steps, [](Offloader&) {});
}

Candidate AnnealedSearch::filled(const std::vector<int>& steps) {
  return edited(steps,
                [&](Offloader& offloader) { offloader.fill(settings_.price / 2, settings_); });
}

// Every byte takes the link the same time, so the link acts as a larger budget: recompute for
// that one, and offload what is still held. If that overshoots, aim lower by twice as much.
Priced AnnealedSearch::offloaded_within_budget() {
  Priced found;
  for (i64 tries = 2, aim = settings_.budget + carried_;
       tries-- && found.schedule.peak > settings_.budget && !settings_.is_late();) {
    const CutSchedule cut = cut_at_peak(recorded_, aim, kCutWork);
    if (found.schedule.steps.empty()) settings_.price = cut.price;
    found = better(found, {filled(cut.under)});
    aim -= 2 * (found.schedule.peak - settings_.budget);
  }
  return found;
}

Timetable AnnealedSearch::timetable(const Candidate& found) {
  const auto prune = [&](Offloader& offloader) { offloader.prune(settings_); };
  const auto steps = offloads_ ? edited(found.steps, prune).steps : found.steps;
  return measured(setting_, timetable_of(setting_.graph, model_.graph, model_.link, steps));
}

}  // namespace planner
