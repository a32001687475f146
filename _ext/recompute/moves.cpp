#include "recompute/moves.hpp"

#include <algorithm>
#include <cmath>
#include <span>

namespace planner {
namespace {

constexpr i64 kDrawWork = 40, kLookWork = 10;

// How often each move is drawn. The rest are evictions, most of which are turned down at a glance.
struct Mix {
  double hold, hoist, exchange;
};
constexpr Mix kEvenMix{0.04, 0.02, 0.015}, kAimedMix{0.1, 0.022, 0.03};
constexpr double kAimedEvictions = 0.45, kAimedRepeats = 0.92;

// An eviction is tried if it seems to pay with this margin, and otherwise only by chance.
constexpr double kOptimism = 1.8;
constexpr double kBoldEviction = 0.01, kBoldPostponement = 0.15, kBoldWhenAimed = 0.3;

constexpr int kExchangeDraws = 20;

}  // namespace

std::vector<int> storages_by_size(const StorageGraph& graph, bool remakeable) {
  std::vector<int> pool;
  double bytes = 0, count = 0;
  for (const auto& storage : graph.storages) {
    if (storage.producer != kNone && !graph.is_send(storage.producer))
      bytes += storage.size, ++count;
  }
  for (int s = 0; s < std::ssize(graph.storages); ++s) {
    const auto& storage = graph.storages[s];
    if (storage.producer == kNone || !storage.size) continue;
    if (remakeable && !graph.can_repeat(storage.producer, storage.producer + 1)) continue;
    pool.insert(pool.end(), 1 + 5 * std::sqrt(storage.size * count / bytes), s);
  }
  return pool;
}

Moves::Moves(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure,
             Random& random)
    : graph_(graph),
      timeline_(timeline),
      pressure_(pressure),
      random_(random),
      editor_(graph, timeline, pressure, random),
      evictable_(storages_by_size(graph, true)) {
  for (int storage : evictable_) {
    if (tickets_.empty() || tickets_.back().storage != storage) tickets_.push_back({storage, 0});
    ++tickets_.back().count;
  }
}

void Moves::aim_at(int run) {
  aimed_.clear();
  if (run == kNone) return;
  // This pass has no branch, so that its many cache misses overlap.
  std::vector<Tickets> spanning(tickets_.size());
  std::size_t found = 0;
  for (const Tickets& tickets : tickets_) {
    const auto& events = timeline_.events(tickets.storage);
    spanning[found] = tickets;
    found +=
        !timeline_.precedes(run, events.front().run) & !timeline_.precedes(events.back().run, run);
  }
  timeline_.work += kLookWork * std::ssize(tickets_);
  for (const auto [storage, count] : std::span(spanning).first(found)) {
    const auto& next = timeline_.events(storage)[timeline_.events_before(storage, run)];
    if (next.writes() && next.run != run) continue;
    for (int left = count; left--;) aimed_.push_back(storage);
  }
}

bool Moves::try_one() {
  timeline_.work += kDrawWork;
  const Mix& mix = aimed_.empty() ? kEvenMix : kAimedMix;
  const double draw = random_.uniform();
  if (draw >= mix.hold + mix.hoist + mix.exchange || timeline_.repeats().empty()) return evict();
  const int run = pick_repeat();
  if (graph_.is_send(timeline_[run].op)) return false;  // it goes with its last fetch
  if (draw < mix.hoist) return hoist(run);
  draw < mix.hoist + mix.hold ? hold(run) : exchange(run);
  return true;
}

// When aimed: one that writes or reads a storage held there, or a near ancestor of it.
int Moves::pick_repeat() {
  if (!aimed_.empty() && random_.chance(kAimedRepeats)) {
    int storage = pick(aimed_);
    for (int hops = random_.below(3); hops--;) {
      const auto reads = graph_.reads(graph_.storages[storage].producer);
      if (reads.empty()) break;
      const int input = reads[random_.below(reads.size())].storage;
      if (graph_.storages[input].producer != kNone) storage = input;
    }
    const auto& events = timeline_.events(storage);
    const int run = events[random_.below(events.size())].run;
    if (timeline_.is_repeat(run)) return run;
  }
  return pick(timeline_.repeats());
}

int Moves::a_little_before(int run) {
  for (int steps = 1 + 2 * random_.exponential(); steps--;) run = timeline_.predecessor(run);
  return run;
}

bool Moves::evict() {
  if (evictable_.empty()) return false;
  const bool aimed = !aimed_.empty() && random_.chance(kAimedEvictions);
  const int storage = pick(aimed ? aimed_ : evictable_);
  const int event = random_.below(timeline_.events(storage).size() - 1);
  return evict_after(storage, event, aimed && random_.chance(kBoldWhenAimed));
}

bool Moves::evict_after(int storage, int event, bool regardless) {
  const auto& events = timeline_.events(storage);
  if (event < 0 || event + 1 >= std::ssize(events) || events[event + 1].writes()) return false;
  const int op = graph_.storages[storage].producer, after = events[event].run;
  int target = events[event + 1].run;
  if (timeline_.precedes(graph_.ops[op].last_stage, target)) target = graph_.ops[op].last_stage;
  if (random_.chance(0.07)) target = a_little_before(target);
  if (!timeline_.precedes(after, target)) return false;

  // Where nothing has read the copy yet, the run that made it is only postponed.
  const bool postpones = events[event].writes() && timeline_[after].op == op &&
                         (timeline_.is_repeat(after) || graph_.may_reorder);
  const double relief = graph_.storages[storage].size * pressure_.relief(after, target);
  const double worth = kOptimism * relief - (postpones ? 0 : graph_.ops[op].cost);
  if (regardless || random_.chance(postpones ? kBoldPostponement : kBoldEviction)) {
    return editor_.repeat(op, target, Editor::kNoLimit);
  }
  return worth > 0 && editor_.repeat(op, target, worth);
}

void Moves::hold(int run) { editor_.remove(run); }

// Under a tight budget neither half of this would be accepted alone.
void Moves::exchange(int run) {
  const auto made = graph_.writes(timeline_[run].op);
  const int held = made[random_.below(made.size())];
  const int first =
      timeline_[timeline_.events(held)[timeline_.events_before(held, run) - 1].run].stage;
  const std::vector<int>& unread = editor_.remove(run);

  // The others are among what the removed repeats read, or anything held at the same time.
  const auto& pool = !unread.empty() && random_.chance(0.5) ? unread
                     : aimed_.empty()                       ? evictable_
                                                            : aimed_;
  const int during =
      random_.chance(0.5)
          ? run
          : timeline_.first_run_of_stage(first + random_.below(timeline_[run].stage - first + 1));
  const double size = graph_.storages[held].size;
  double owed = size;
  for (int draws = kExchangeDraws; draws-- && owed > 0 && !pool.empty();) {
    timeline_.work += kDrawWork;
    const int other = pick(pool);
    const auto& storage = graph_.storages[other];
    if (other == held || storage.producer == kNone) continue;
    if (storage.size < owed / 4 || storage.size > 4 * size) continue;
    if (evict_after(other, timeline_.events_before(other, during) - 1, true))
      owed -= 1.5 * storage.size;
  }
}

bool Moves::hoist(int run) {
  const int op = timeline_[run].op;
  const auto reads = graph_.reads(op);
  int target = run;
  if (!reads.empty() && random_.chance(0.5)) {
    // To just after the previous use of an input, which may then be freed there.
    const int storage = reads[random_.below(reads.size())].storage;
    const int before = timeline_.events_before(storage, run);
    if (before) target = timeline_.successor(timeline_.events(storage)[before - 1].run);
  } else if (random_.chance(0.5)) {
    const int back = 1 + static_cast<int>(2 * random_.exponential());
    target = timeline_.first_run_of_stage(std::max(0, timeline_[run].stage - back));
  } else {
    target = a_little_before(run);
  }
  return target != run && timeline_.can_repeat(op, target) &&
         editor_.repeat(op, target, Editor::kNoLimit, run);
}

}  // namespace planner
