#include "joint/joint.hpp"

#include <algorithm>
#include <cmath>

#include "joint/joint_moves.hpp"
#include "joint/timetable.hpp"
#include "recompute/anneal.hpp"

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
// The best schedule can be a trap, so this share of the runs goes on from the last result instead.
constexpr double kWanderChance = 0.3;

struct Run {
  Shares shares;
  double work;
  double heat = 1, softness = 1;
  double free_heat = 0.1;  // enough for an order to drift, without melting it
};

JointModel model_of(const Graph& graph, StorageGraph model, const Techniques& techniques) {
  model.may_reorder = techniques.reorder;
  for (int op = 0; op < model.finish() && !techniques.recompute; ++op)
    model.ops[op].last_stage = op;
  Precedence precedence(graph, model);
  LinkTerms link{.bytes = {}, .host_budget = techniques.host_budget};
  for (i64 b = 0; b < graph.buffers() && techniques.link_bytes_per_second; ++b) {
    link.nanoseconds_per_byte = 1e9 / techniques.link_bytes_per_second;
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

class JointSearch::State {
 public:
  State(const Graph& graph, i64 unit, const Techniques& techniques)
      : graph_(graph),
        recorded_(graph, unit),
        model_(model_of(graph, recorded_, techniques)),
        recomputes_(techniques.recompute),
        offloads_(model_.graph.ops.size() > recorded_.ops.size()) {}

  Timetable search(const RematGoal& goal, Column schedule) {
    begin(goal);
    const Candidate start = measured_with_stall(model_.graph.without_views(schedule));
    best_ = last_ = {start};
    if (is_finished() || !(offloads_ || model_.graph.may_reorder)) return timetable(start);
    const double ops = recorded_.finish();
    const double most = goal.effort * std::min(kLeastWork + kWorkPerPairOfOps * ops * ops,
                                               kMostWork / (1 + ops / kOpsBeyondCache));
    shortest_ = std::min(kSettlingWork + kRunWorkPerOp * ops, most / (2 * kUsualRun));
    settings_.price = cut_at_peak(recorded_, settings_.budget, kCutWork).price;

    if (offloads_ && !recomputes_)
      settings_.price = model_.link.nanoseconds_per_byte;  // of a stall

    double promise = offloads_ || !recomputes_ ? 1 : 0;
    if (offloads_) start_by_offloading(most);
    if (!promise) promise = start_by_reordering();
    if (!offloads_) run_from(best_, {all_techniques(), shortest_});
    const auto gain = [&] {
      const bool both_fit = start.peak <= settings_.budget && start.cost;
      return both_fit ? 1 - static_cast<double>(best_.schedule.cost) / start.cost : 1;
    };
    while (!is_finished()) {
      const double share =
          std::clamp(std::max(promise, gain()) / kGainWorthAllWork, kLeastShare, 1.0);
      const double left = most * share - work;
      if (left <= shortest_) break;
      run_from(random_.chance(kWanderChance) ? last_ : best_, draw_run(left));
    }
    adjustment_work_ = kAdjustmentShare * std::min<double>(work, most) + shortest_ / 4;
    return timetable(gain() < kNegligibleGain ? start : best_.schedule);
  }

  Timetable adjust(const RematGoal& goal) {
    begin(goal);
    Run run{all_techniques(), adjustment_work_, kLeastHeat, kLeastHeat};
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

  i64 work = 0;

 private:
  bool is_finished() const { return settings_.finished_with(best_.schedule); }

  Shares all_techniques() const {
    return {1.0 * recomputes_, 1.0 * model_.graph.may_reorder, 1.0 * offloads_};
  }

  Run draw_run(double most_work) {
    const auto doubled = [&](double least, int doublings) {
      return least * (1 << random_.below(doublings));
    };
    Run run{all_techniques(), kUsualRun * shortest_, doubled(kLeastHeat, kHeatDoublings),
            doubled(kLeastSoftness, kSoftnessDoublings)};
    if (best_.schedule.peak > settings_.budget) run.work *= kSlowerUntilFit;
    while (random_.chance(kDoublingChance)) run.work *= 2;
    run.work = std::min(run.work, most_work);
    run.free_heat = 0.5 * random_.below(3) * random_.uniform();
    // Beside a link, the order matters less and costs as much to search.
    run.shares.reorder *= doubled(offloads_ ? 0.125 : 0.5, 3);
    return run;
  }

  void run_from(const Priced& start, const Run& run) {
    if (is_finished()) return;
    last_ = annealed(start, run);
    best_ = better(best_, last_);
  }

  // Returns the share of the excess bytes that reordering alone removes.
  double start_by_reordering() {
    const Candidate plain = measured_with_stall(recorded_.recorded_steps());
    run_from({plain}, {{.reorder = 1}, shortest_});
    const double share = static_cast<double>(plain.peak - last_.schedule.peak) /
                         std::max<i64>(plain.peak - settings_.budget, 1);
    if (share > kGainWorthAllWork / 2) run_from(last_, {all_techniques(), kUsualRun * shortest_});
    return share;
  }

  void begin(const RematGoal& goal) {
    random_ = Random(goal.seed);
    settings_.budget = std::max(goal.budget, operand_floor(graph_, recorded_).bytes);
    settings_.stop_after(goal.time_limit);
    settings_.long_schedule = 0;
    double cost = 0;
    for (int op = 0; op < recorded_.finish(); ++op) cost += recorded_.ops[op].cost;
    settings_.good_enough = kNegligibleOverhead * cost;
  }

  const Priced& better(const Priced& one, const Priced& other) const {
    return other.schedule.rank(settings_.budget) < one.schedule.rank(settings_.budget) ? other
                                                                                       : one;
  }

  // Applies `edit` to the transfers of some steps.
  Candidate edited(const std::vector<int>& steps, auto edit) {
    Timeline timeline(model_.graph, steps);
    Link link(model_.graph, model_.link, timeline);
    Offloader offloader(model_.graph, timeline, link, settings_.budget);
    edit(offloader);
    link.set_clocks();
    work += timeline.work;
    const i64 stall = std::min(link.stall(), kMostStall);
    return {timeline.steps(), timeline.peak(), timeline.cost() + stall};
  }

  Candidate measured_with_stall(const std::vector<int>& steps) {
    return edited(steps, [](Offloader&) {});
  }

  Candidate filled(const std::vector<int>& steps) {
    return edited(steps,
                  [&](Offloader& offloader) { offloader.fill(settings_.price / 2, settings_); });
  }

  // Every byte takes the link the same time, so the link acts as a larger budget: recompute for
  // that one, and offload what is still held. If that overshoots, aim lower by twice as much.
  Priced offloaded_within_budget() {
    Priced found;
    for (i64 tries = 2, aim = settings_.budget + carried_;
         tries-- && found.schedule.peak > settings_.budget && !settings_.is_late();) {
      if (!recomputes_) return {filled(recorded_.recorded_steps())};
      const CutSchedule cut = cut_at_peak(recorded_, aim, kCutWork);
      if (found.schedule.steps.empty()) settings_.price = cut.price;
      found = better(found, {filled(cut.under)});
      aim -= 2 * (found.schedule.peak - settings_.budget);
    }
    return found;
  }

  void start_by_offloading(double most) {
    const std::vector<int> plain = recorded_.recorded_steps();
    Priced start{filled(plain)};
    carried_ = std::ranges::max(recorded_.loads(plain)) - start.schedule.peak;
    if (recomputes_ && start.schedule.peak > settings_.budget)
      start = better(start, offloaded_within_budget());
    best_ = better(best_, start);
    const Shares shares{.recompute = 1.0 * recomputes_, .offload = 1};
    // A cool run makes it fit, if need be. A hot one then chooses anew what travels.
    if (start.schedule.peak > settings_.budget) {
      run_from(start, {shares, kUsualRun * shortest_, 2 * kLeastHeat, 2 * kLeastSoftness});
      start = last_;
    }
    run_from(start, {shares, kHotShare * most, kHotRun, 1, 1});
  }

  Priced annealed(const Priced& start, const Run& run) {
    settings_.work = 1 + run.work;
    settings_.heat = run.heat;
    settings_.softness = run.softness;
    settings_.free_heat = run.free_heat;
    settings_.moves = [&](Timeline& timeline, const Pressure& pressure) {
      return std::make_unique<JointMoves>(model_, timeline, pressure, random_, run.shares,
                                          settings_.budget, settings_.price);
    };
    work += settings_.work;
    return anneal(model_.graph, start, settings_, random_);
  }

  Timetable timetable(const Candidate& found) {
    const auto prune = [&](Offloader& offloader) { offloader.prune(settings_); };
    const auto steps = offloads_ ? edited(found.steps, prune).steps : found.steps;
    return timetable_of(graph_, model_.graph, model_.link, steps);
  }

  const Graph graph_;
  const StorageGraph recorded_;
  const JointModel model_;
  const bool recomputes_, offloads_;
  Random random_{0};
  Annealing settings_;
  Priced best_, last_;
  i64 carried_ = 0;  // by how much offloading alone lowers the recorded peak
  double shortest_ = 0, adjustment_work_ = 0;
};

JointSearch::JointSearch(const Graph& graph, i64 unit, const Techniques& techniques)
    : state_(std::make_unique<State>(graph, unit, techniques)) {}
JointSearch::~JointSearch() = default;

Timetable JointSearch::search(const RematGoal& goal, Column start) {
  return state_->search(goal, start);
}
Timetable JointSearch::adjust(const RematGoal& goal) { return state_->adjust(goal); }
i64 JointSearch::work() const { return state_->work; }

}  // namespace planner
