#include "recompute/moves.hpp"

#include <algorithm>
#include <cmath>

namespace planner {
namespace {

constexpr double kNoLimit = 1e300;
constexpr i64 kDrawWork = 40, kVisitWork = 30;

}  // namespace

Moves::Moves(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure, Dice& dice)
    : graph_(graph),
      timeline_(timeline),
      pressure_(pressure),
      dice_(dice),
      planned_(graph.ops.size()) {
  double bytes = 0, count = 0;
  for (const auto& storage : graph.storages) {
    if (storage.producer != kNone) bytes += storage.size, ++count;
  }
  for (int s = 0; s < std::ssize(graph.storages); ++s) {
    const auto& storage = graph.storages[s];
    if (storage.producer == kNone || !storage.size) continue;
    if (!graph.can_repeat(storage.producer, storage.producer + 1)) continue;
    // Large storages matter more, so they are drawn more often.
    evictable_.insert(evictable_.end(), 1 + 5 * std::sqrt(storage.size * count / bytes), s);
  }
}

bool Moves::try_one() {
  unread_.clear();
  double draw = dice_.uniform();
  if ((draw -= 0.04) < 0) return hold();
  if ((draw -= 0.02) < 0) return hoist();
  if ((draw -= 0.015) < 0) return exchange();
  return evict();
}

bool Moves::evict() {
  timeline_.work += kDrawWork;
  if (evictable_.empty()) return false;
  const int storage = evictable_[dice_.below(evictable_.size())];
  const auto& events = timeline_.events(storage);
  if (events.size() < 2) return false;
  return evict_after(storage, dice_.below(events.size() - 1), false);
}

bool Moves::evict_after(int storage, int gap, bool regardless) {
  const auto& events = timeline_.events(storage);
  if (gap < 0 || gap + 1 >= std::ssize(events) || events[gap + 1].writes()) return false;
  const int op = graph_.storages[storage].producer, after = events[gap].run;
  int target = events[gap + 1].run;
  if (timeline_[target].stage > graph_.ops[op].last_stage) target = graph_.ops[op].last_stage;
  if (dice_.chance(0.07)) {
    for (int back = dice_.exponential() * 2; back >= 0; --back)
      target = timeline_.predecessor(target);
  }
  if (!timeline_.precedes(after, target) || timeline_[target].stage <= op) return false;

  // Where nothing has read the copy yet, the repeat that made it only moves.
  const bool moves = events[gap].writes() && timeline_.is_repeat(after);
  double worth = graph_.storages[storage].size * pressure_.relief(after, target);
  worth = worth * 1.8 - (moves ? 0 : graph_.ops[op].cost);
  const bool bold = regardless || dice_.chance(moves ? 0.15 : 0.01);
  if (worth <= 0 && !bold) return false;
  begin_plan(target);
  const double limit = bold ? kNoLimit : worth;
  if (plan_inputs(op, limit) >= limit) {
    abandon_plan_from(0);
    return false;
  }
  plan_.push_back({op, kNone});
  apply_plan();
  return true;
}

bool Moves::hold() {
  timeline_.work += kDrawWork;
  const auto& repeats = timeline_.repeats();
  if (repeats.empty()) return false;
  erase(repeats[dice_.below(repeats.size())]);
  tidy(dice_.chance(0.8));
  return true;
}

// Under a tight budget neither half of this is accepted alone.
bool Moves::exchange() {
  timeline_.work += kDrawWork;
  const auto& repeats = timeline_.repeats();
  if (repeats.empty()) return false;
  const int run = repeats[dice_.below(repeats.size())];
  const auto made = graph_.writes(timeline_[run].op);
  const int held = made[dice_.below(made.size())];
  const int from = timeline_.events(held)[timeline_.events_before(held, run) - 1].run;
  erase(run);
  tidy(dice_.chance(0.8));

  // The other storage is one that the removed repeats read, or any that is held at the same time.
  const bool nearby = !unread_.empty() && dice_.chance(0.5);
  const int first = timeline_[from].stage, stages = timeline_[run].stage - first + 1;
  const int during = dice_.chance(0.5) ? run : first + dice_.below(stages);
  i64 owed = graph_.storages[held].size;
  for (int tries = 20; tries > 0 && owed > 0; --tries) {
    timeline_.work += kDrawWork;
    const auto& pool = nearby ? unread_ : evictable_;
    const int other = pool[dice_.below(pool.size())];
    const auto& storage = graph_.storages[other];
    if (other == held || storage.producer == kNone) continue;
    if (4 * storage.size < owed || storage.size > 4 * graph_.storages[held].size) continue;
    if (evict_after(other, timeline_.events_before(other, during) - 1, true))
      owed -= storage.size * 1.5;
  }
  return true;
}

bool Moves::hoist() {
  timeline_.work += kDrawWork;
  const auto& repeats = timeline_.repeats();
  if (repeats.empty()) return false;
  const int run = repeats[dice_.below(repeats.size())], op = timeline_[run].op;
  const auto reads = graph_.reads(op);
  int target = run;
  if (!reads.empty() && dice_.chance(0.5)) {
    // To just after the previous use of an input, which may then be freed there.
    const int storage = reads[dice_.below(reads.size())].storage;
    const int before = timeline_.events_before(storage, run);
    if (!before) return false;
    target = timeline_.successor(timeline_.events(storage)[before - 1].run);
  } else if (dice_.chance(0.5)) {
    target = std::max(0, timeline_[run].stage - 1 - static_cast<int>(dice_.exponential() * 2));
  } else {
    for (int back = dice_.exponential() * 2; back >= 0; --back)
      target = timeline_.predecessor(target);
  }
  if (target == run || !graph_.can_repeat(op, timeline_[target].stage)) return false;
  begin_plan(target);
  plan_inputs(op, kNoLimit);
  plan_.push_back({op, run});
  apply_plan();
  return true;
}

void Moves::begin_plan(int target) {
  target_ = target;
  visits_left_ = dice_.chance(0.1) ? 200 : 40;
  const double noise = dice_.exponential();
  price_noise_ = 0.3 + noise * noise * 0.8;
}

// Plans to have an operator's inputs at the target. Returns the estimated cost, or at least
// `limit` where that is too much. `visits_left_` bounds the depth of this recursion.
double Moves::plan_inputs(int op, double limit) {
  double cost = 0;
  const auto reads = graph_.reads(op);
  const bool backwards = reads.size() > 1 && dice_.chance(0.5);
  for (std::size_t i = 0; i < reads.size() && cost < limit; ++i) {
    const auto& read = reads[backwards ? reads.size() - 1 - i : i];
    if (read.repeated) cost += plan_storage(read.storage, limit - cost);
  }
  return cost;
}

// The cheapest of holding the last copy until the target, remaking it, and hoisting the next.
double Moves::plan_storage(int storage, double limit) {
  timeline_.work += kVisitWork;
  const int op = graph_.storages[storage].producer;
  if (op != kNone && planned_[op]) return 0;
  const auto& events = timeline_.events(storage);
  const auto next = events.begin() + timeline_.events_before(storage, target_);
  if (next == events.begin() || (next != events.end() && !next->writes())) return 0;

  const double bytes = graph_.storages[storage].size * price_noise_;
  const double holding = bytes * pressure_.strain(next[-1].run, target_);
  if (op == kNone || visits_left_ <= 0 || !graph_.can_repeat(op, timeline_[target_].stage)) {
    return holding;
  }
  --visits_left_;
  Step step{op, kNone};
  double cost = graph_.ops[op].cost;
  if (next != events.end()) {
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

void Moves::abandon_plan_from(std::size_t step) {
  for (; plan_.size() > step; plan_.pop_back()) planned_[plan_.back().op] = false;
}

void Moves::apply_plan() {
  for (const Step& step : plan_) insert(step.op, target_);
  for (const Step& step : plan_) {
    if (step.replaces != kNone) erase(step.replaces);
  }
  abandon_plan_from(0);
  tidy(dice_.chance(0.6));
}

// A new copy takes readers from the one before it.
int Moves::insert(int op, int before) {
  const int run = timeline_.insert(op, before);
  for (int storage : graph_.writes(op)) {
    const auto& previous = timeline_.events(storage)[timeline_.events_before(storage, run) - 1];
    if (previous.writes()) suspect(previous.run);
  }
  return run;
}

void Moves::erase(int run) {
  timeline_.erase(run);
  for (const auto& read : graph_.reads(timeline_[run].op)) {
    unread_.push_back(read.storage);
    const int before = timeline_.events_before(read.storage, run);
    if (before && timeline_.events(read.storage)[before - 1].writes()) {
      suspect(timeline_.events(read.storage)[before - 1].run);
    }
  }
}

void Moves::suspect(int run) {
  if (!timeline_.is_repeat(run)) return;
  suspects_.emplace_back(timeline_[run].op, run);
  std::ranges::push_heap(suspects_);
}

int Moves::first_reader(int run) const {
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
void Moves::tidy(bool postpone) {
  while (!suspects_.empty()) {
    std::ranges::pop_heap(suspects_);
    const auto [op, run] = suspects_.back();
    suspects_.pop_back();
    timeline_.work += kVisitWork;
    if (!timeline_[run].present) continue;
    const int reader = first_reader(run);
    if (reader == kNone) {
      erase(run);
    } else if (postpone && timeline_[reader].stage > timeline_[run].stage &&
               graph_.can_repeat(op, timeline_[reader].stage)) {
      insert(op, reader);
      erase(run);
    }
  }
}

}  // namespace planner
