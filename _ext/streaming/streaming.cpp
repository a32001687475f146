#include "streaming/streaming.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/interrupt.hpp"
#include "recompute/cut.hpp"
#include "streaming/timing.hpp"

namespace planner {
namespace {

// Work is counted in units of about two nanoseconds, as in the annealing.
constexpr double kWork = 4e7, kWorkPerStep = 150;
constexpr double kFewestRounds = 2, kMostRounds = 300;

// The slack first doubles, from nothing and then from a typical storage, while that pays.
constexpr int kSlackPatience = 2;
// The share by which prices move in a round. Higher ones make two selections take turns.
constexpr double kPriceStep = 0.25;
constexpr double kFirstSendPrice = 0.5;  // a step fetches at least what it sends, and often more

// Each aim is a short run of remat, and a few rounds. Only the best gets a longer look.
constexpr int kAims = 7;
// The first leaves some of the budget for the sources in use. Right at a floor, remat does badly.
constexpr double kLikelyAim = 0.7, kAboveFloor = 1.15;
constexpr double kAimShare = 0.15, kRematEffort = 0.25;
// Past this many operators, the fixed cost of a run of remat leaves time for fewer aims.
constexpr double kOpsForAllAims = 20'000;

}  // namespace

StreamingSearch::StreamingSearch(const Setting& setting, std::vector<i64> order, Column sources,
                                 bool recompute)
    : setting_(setting), order_(std::move(order)), sources_(sources) {
  if (!recompute) return;
  working_ = std::make_unique<WorkingGraph>(setting.graph, order_, sources);
  model_ = std::make_unique<StorageGraph>(working_->graph, setting.unit);
}

void StreamingSearch::begin(const RematGoal& goal) {
  goal_ = goal;
  deadline_ = Deadline(goal.time_limit);
  random_ = Random(goal.seed);
}

Timetable StreamingSearch::search(const RematGoal& goal) {
  begin(goal);
  if (!model_) return (best_ = streamed(order_, rounds(1))).timetable;
  search_aims();
  if (deadline_.passed()) return best_.timetable;
  Found longer = recomputed(best_.aim, 1);
  if (longer.timetable.rank(goal.budget) > best_.timetable.rank(goal.budget)) {
    longer = streamed(best_.schedule, rounds(1));
    longer.aim = best_.aim;
  }
  return keep_better(best_, std::move(longer)).timetable;
}

Timetable StreamingSearch::adjust(const RematGoal& goal) {
  begin(goal);
  Found found = streamed(best_.schedule, rounds(0.5));
  const i64 excess = found.timetable.peak - goal.budget;
  if (model_ && excess > 0) keep_better(found, recomputed(best_.aim - excess, kAimShare));
  return found.timetable;
}

const StreamingSearch::Found& StreamingSearch::keep_better(Found& best, Found other) const {
  if (other.timetable.rank(goal_.budget) < best.timetable.rank(goal_.budget))
    best = std::move(other);
  return best;
}

// A lower aim repeats more and copies less. The time has plateaus, so the first aims are spread
// over the range. Each later one halves the wider stretch beside the best, on a logarithmic scale.
void StreamingSearch::search_aims() {
  const double low = std::max<i64>(memory_floor(*model_).bytes, 1);
  const double high =
      std::max<double>(std::ranges::max(model_->loads(model_->recorded_steps())), low);
  const auto between = [](double a, double b) { return std::sqrt(a * b); };
  const double likely =
      std::clamp(kLikelyAim * goal_.budget, std::min(kAboveFloor * low, high), high);
  const double spread[] = {likely, between(likely, high), between(low, likely)};
  std::set<i64> tried{i64(low) - 1, i64(high) + 1};
  const int aims =
      std::clamp<double>(kAims * goal_.effort * kOpsForAllAims / order_.size(), 2, kAims);
  for (int count = 0; count < aims && !(count && deadline_.passed()); ++count) {
    i64 aim = spread[std::min(count, 2)];
    if (count > 2) {
      const auto best = tried.find(best_.aim);
      const double below = *std::prev(best), above = *std::next(best);
      aim = std::max(between(*best, above * below > double(*best) * *best ? above : below), low);
    }
    if (tried.insert(aim).second) keep_better(best_, recomputed(aim, kAimShare));
  }
}

StreamingSearch::Found StreamingSearch::recomputed(i64 aim, double share) {
  const RematGoal goal{aim, goal_.effort * kRematEffort * share, deadline_.seconds_left() * share,
                       random_.bits()};
  std::vector<i64> schedule = remat_once(*model_, goal);
  for (i64& op : schedule) op = order_[op];
  Found found = streamed(std::move(schedule), rounds(share));
  found.aim = aim;
  return found;
}

int StreamingSearch::rounds(double share) const {
  const double affordable = share * goal_.effort * kWork / (kWorkPerStep * order_.size());
  return std::clamp(affordable, kFewestRounds, kMostRounds * std::max(goal_.effort, 1.0));
}

StreamingSearch::Found StreamingSearch::streamed(std::vector<i64> schedule, int rounds) {
  const Usage usage(setting_.graph, setting_.unit, schedule, sources_);
  const Selection selection(usage, goal_.budget, setting_.host_budget);
  const double per_byte = 1e9 / setting_.link_bytes_per_second;
  LinkPrices prices{std::vector<double>(usage.finish() + 1, kFirstSendPrice),
                    std::vector<double>(usage.finish() + 1, 1)};
  std::unique_ptr<Timing> best;
  Random for_order(goal_.seed);
  double best_slack = 0, slack = 0;
  for (int round = 0, misses = 0;
       round < rounds && !(best && (!best->stall() || deadline_.passed())); ++round) {
    poll_interrupt();
    const bool is_stuck = misses > 2 * kSlackPatience && round % 2;
    const Away away = selection.choose(std::min<double>(slack, selection.limit()), prices,
                                       is_stuck ? &for_order : nullptr);
    auto timing = std::make_unique<Timing>(usage, away, selection.limit(), per_byte, true);
    if (timing->away() != away) {
      timing = std::make_unique<Timing>(usage, timing->away(), selection.limit(), per_byte, false);
    }
    work_ += kWorkPerStep * usage.finish();
    const bool better = !best || timing->stall() < best->stall();
    misses = better && misses < kSlackPatience ? 0 : misses + 1;
    if (misses >= kSlackPatience) timing->reprice(prices, kPriceStep);
    if (better) best = std::move(timing), best_slack = slack;
    slack = misses < kSlackPatience ? std::max(2 * slack, selection.typical_size())
                                    : (best_slack + selection.typical_size() * random_.uniform()) *
                                          (0.4 + random_.uniform());
  }
  return {measured(setting_, best->timetable()), std::move(schedule)};
}

}  // namespace planner
