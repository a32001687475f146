#include "joint/shifter.hpp"

#include <algorithm>

namespace planner {
namespace {

constexpr i64 kObstacleWork = 6, kStorageWork = 12, kShiftWork = 40;

// A chain of views and small operators is often this long. Longer groups are seldom accepted.
constexpr int kMostForcedCompanions = 24;
// A run does most good next to what it reads or feeds, so it often goes as far as it may.
constexpr double kAllTheWay = 0.5;
// Where memory is plentiful a shift gains nothing at once, but it may clear the way for another.
constexpr double kIdleShift = 0.1;

}  // namespace

// The runs that this one may not pass. Passing the write that serves a read is allowed where there
// is an older copy, but it would undo a repeat, which other moves do better.
void Shifter::for_each_obstacle(int run, bool later, auto visit) {
  const int op = timeline_[run].op;
  const bool first = !timeline_.is_repeat(run);
  if (first) {
    const auto others = later ? precedence_.after(op) : precedence_.before(op);
    for (int other : others) visit(other);
    timeline_.work += kObstacleWork * std::ssize(others);
  } else if (op < graph_.finish()) {
    visit(later ? graph_.ops[op].last_stage : op);
  }
  if (later) {
    for (int storage : graph_.writes(op)) {
      const auto& events = timeline_.events(storage);
      auto event = events.begin() + timeline_.events_before(storage, run) + 1;
      const auto from = event;
      for (; event != events.end() && !event->writes(); ++event) visit(event->run);
      if (event != events.end()) visit(event->run);
      timeline_.work += kStorageWork + kObstacleWork * (event - from);
    }
    return;
  }
  for (const auto& read : graph_.reads(op)) {
    if (graph_.storages[read.storage].producer == kNone) continue;
    const auto& events = timeline_.events(read.storage);
    int i = timeline_.events_before(read.storage, run);
    for (; i && !events[i - 1].writes(); --i) ++timeline_.work;
    if (i) visit(events[i - 1].run);
    timeline_.work += kStorageWork;
  }
  if (!first) return;
  // Every run of them counts, since the last may be taken along, and that may pass the others.
  for (int closed : precedence_.closed_by(op)) {
    const auto& events = timeline_.events(graph_.writes(closed)[0]);
    for (const auto& event : events) {
      if (timeline_[event.run].op == closed) visit(event.run);
    }
    timeline_.work += kStorageWork + std::ssize(events);
  }
}

// kNone if a run may go to the very start.
int Shifter::nearest_obstacle(int run, bool later, int ignored) {
  int nearest = later ? graph_.finish() : kNone;
  for_each_obstacle(run, later, [&](int other) {
    if (other == ignored) return;
    if (nearest == kNone || timeline_.precedes(other, nearest) == later) nearest = other;
  });
  return nearest;
}

// A run in (after, before]. Every window is as likely, which keeps their sizes even.
int Shifter::place_between(int after, int before) {
  const int first = after == kNone ? 0 : timeline_.window_of(after);
  const int place = [&] {
    const auto& members =
        timeline_.members(first + random_.below(timeline_.window_of(before) - first + 1));
    return members[random_.below(members.size())];
  }();
  if (timeline_.precedes(before, place)) return before;
  return after == kNone || timeline_.precedes(after, place) ? place : timeline_.successor(after);
}

bool Shifter::shift(int run, bool later, int companions) {
  const auto further = [&](int a, int b) {
    return later ? timeline_.precedes(b, a) : timeline_.precedes(a, b);
  };
  const auto next_to = [&](int r) {
    return later ? timeline_.successor(r) : timeline_.predecessor(r);
  };
  group_.clear();
  obstacles_.clear();
  int obstacle = run;
  do {
    if (std::ssize(group_) > companions + kMostForcedCompanions) return false;
    group_.push_back(obstacle);
    for_each_obstacle(obstacle, later, [&](int other) {
      obstacles_.push_back(other);
      std::ranges::push_heap(obstacles_, further);
    });
    for (; !obstacles_.empty() && obstacles_.front() == obstacle; obstacles_.pop_back()) {
      std::ranges::pop_heap(obstacles_, further);
    }
    obstacle = !obstacles_.empty() ? obstacles_.front() : later ? graph_.finish() : kNone;
    timeline_.work += kShiftWork;
  } while (obstacle != kNone && obstacle != graph_.finish() &&
           (std::ssize(group_) <= companions || next_to(group_.back()) == obstacle));

  const int edge = group_.back();
  int before = later               ? obstacle
               : obstacle == kNone ? timeline_.members(0).front()
                                   : timeline_.successor(obstacle);
  if (!random_.chance(kAllTheWay))
    before = later ? place_between(edge, obstacle) : place_between(obstacle, edge);
  if (before == edge || (later && group_.size() == 1 && before == timeline_.successor(edge)))
    return false;
  const double strain = later ? pressure_.strain(run, before) : pressure_.strain(before, run);
  if (strain == 0 && !random_.chance(kIdleShift)) return false;
  if (!later) std::ranges::reverse(group_);
  for (int member : group_) timeline_.move(member, before);
  return true;
}

bool Shifter::move_towards(int run, int before) {
  const bool later = timeline_.precedes(run, before);
  const int obstacle = nearest_obstacle(run, later);
  if (later && timeline_.precedes(obstacle, before)) before = obstacle;
  if (!later && obstacle != kNone && !timeline_.precedes(obstacle, before)) {
    before = timeline_.successor(obstacle);
  }
  if (before == run || before == timeline_.successor(run)) return false;
  timeline_.move(run, before);
  return true;
}

void Shifter::drop_unused_first_run(int op, int repeat) {
  if (timeline_.precedes(nearest_obstacle(op, true, repeat), repeat)) return;
  timeline_.erase(repeat);
  timeline_.move(op, repeat);
}

}  // namespace planner
