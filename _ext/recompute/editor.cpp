#include "recompute/editor.hpp"

#include <algorithm>

namespace planner {
namespace {

constexpr i64 kVisitWork = 30;
constexpr int kVisits = 40, kDeepVisits = 200;
constexpr i64 kWideOperator = 1024;  // outputs; past this, looking at each is counted as work

}  // namespace

bool Editor::repeat(int op, int before, double limit, int replaces) {
  target_ = before;
  visits_left_ = random_.chance(0.1) ? kDeepVisits : kVisits;
  const double noise = random_.exponential();
  price_noise_ = 0.3 + 0.5 * noise * noise;
  const bool affordable = plan_inputs(op, limit) < limit;
  if (affordable) {
    plan_.push_back({op, replaces});
    for (const Step& step : plan_) insert(step.op, target_);
    for (const Step& step : plan_) {
      if (step.replaces != kNone) erase(step.replaces);
    }
    tidy(random_.chance(0.6));
  }
  abandon_plan_from(0);
  unread_.clear();
  return affordable;
}

const std::vector<int>& Editor::remove(int run) {
  erase(run);
  tidy(random_.chance(0.8));
  removed_reads_.swap(unread_);
  unread_.clear();
  return removed_reads_;
}

// Plans to have an operator's inputs at the target. Returns the estimated cost, or at least
// `limit` where that is too much. `visits_left_` bounds the depth of this recursion.
double Editor::plan_inputs(int op, double limit) {
  double cost = 0;
  const auto reads = graph_.reads(op);
  const bool backwards = reads.size() > 1 && random_.chance(0.5);
  for (std::size_t i = 0; i < reads.size() && cost < limit; ++i) {
    const auto& read = reads[backwards ? reads.size() - 1 - i : i];
    if (read.repeated) cost += plan_storage(read.storage, limit - cost);
  }
  return cost;
}

// The cheapest of holding the last copy until the target, remaking it, and hoisting the next.
double Editor::plan_storage(int storage, double limit) {
  timeline_.work += kVisitWork;
  const int op = graph_.storages[storage].producer;
  if (op != kNone && planned_[op]) return 0;
  const auto& events = timeline_.events(storage);
  const auto next = events.begin() + timeline_.events_before(storage, target_);
  if (next == events.begin() || (next != events.end() && !next->writes())) return 0;

  const double bytes = graph_.storages[storage].size * price_noise_;
  const double holding = bytes * pressure_.strain(next[-1].run, target_);
  if (op == kNone || visits_left_ <= 0 || !timeline_.can_repeat(op, target_)) {
    return holding;
  }
  --visits_left_;
  Step step{op, kNone};
  double cost = graph_.ops[op].cost;
  if (next != events.end() && timeline_[next->run].op == op) {
    const double hoisting = bytes * pressure_.strain(target_, next->run);
    if (hoisting <= cost) cost = hoisting, step.replaces = next->run;
  }
  limit = std::min(limit, holding);
  if (cost >= limit) return holding;
  const std::size_t first_step = plan_.size();
  cost += plan_inputs(op, limit - cost);
  if (cost >= limit) {
    abandon_plan_from(first_step);
    return holding;
  }
  plan_.push_back(step);
  planned_[op] = true;
  return cost;
}

void Editor::abandon_plan_from(std::size_t step) {
  for (; plan_.size() > step; plan_.pop_back()) planned_[plan_.back().op] = false;
}

// A new copy takes readers from the one before it.
void Editor::insert(int op, int before) {
  const int run = timeline_.insert(op, before);
  for (int storage : graph_.writes(op)) suspect_last_write(storage, run);
}

void Editor::erase(int run) {
  timeline_.erase(run);
  for (const auto& read : graph_.reads(timeline_[run].op)) {
    unread_.push_back(read.storage);
    suspect_last_write(read.storage, run);
  }
}

void Editor::suspect_last_write(int storage, int before) {
  const int count = timeline_.events_before(storage, before);
  if (!count) return;
  const auto& event = timeline_.events(storage)[count - 1];
  if (!event.writes() || !timeline_.is_repeat(event.run)) return;
  suspects_.emplace_back(timeline_[event.run].op, event.run);
  std::ranges::push_heap(suspects_);
}

int Editor::first_reader(int run) const {
  int first = kNone;
  for (int storage : graph_.writes(timeline_[run].op)) {
    const auto& events = timeline_.events(storage);
    const auto next = events.begin() + timeline_.events_before(storage, run) + 1;
    if (next == events.end() || next->writes()) continue;
    if (first == kNone || timeline_.precedes(next->run, first)) first = next->run;
  }
  return first;
}

// Removes the repeats that nothing reads any more. With `postpone`, those that lost their first
// reader move up to the next. Later operators go first, so that each repeat moves once.
void Editor::tidy(bool postpone) {
  for (int settled = kNone; !suspects_.empty();) {
    std::ranges::pop_heap(suspects_);
    const auto [op, run] = suspects_.back();
    suspects_.pop_back();
    timeline_.work += kVisitWork;
    // An operator is suspected once for each of its outputs, but one look is enough.
    if (!timeline_[run].present || std::exchange(settled, run) == run) continue;
    timeline_.work += kVisitWork * std::max<i64>(std::ssize(graph_.writes(op)) - kWideOperator, 0);
    const int reader = first_reader(run);
    if (reader == kNone) {
      erase(run);
    } else if (postpone && timeline_[reader].stage > timeline_[run].stage &&
               timeline_.can_repeat(op, reader)) {
      insert(op, reader);
      erase(run);
    }
  }
}

}  // namespace planner
