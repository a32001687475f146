#include "streaming/timing.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace planner {

Timing::Timing(const Usage& usage, Away away, i64 limit, double nanoseconds_per_byte, bool may_hold)
    : usage_(usage),
      away_(std::move(away)),
      limit_(limit),
      may_hold_(may_hold),
      loads_(loads_without(usage, away_)),
      send_before_(away_.size(), kNone),
      plain_clock_{0} {
  for (i64 op : usage.schedule) plain_clock_.push_back(plain_clock_.back() + usage.graph.cost[op]);
  list_copies(nanoseconds_per_byte);
  run();
}

void Timing::list_copies(double nanoseconds_per_byte) {
  for (auto [first, last] : usage_.storages) {
    const int storage = usage_.gaps[first].storage;
    const double duration = std::ceil(usage_.graph.size[storage] * nanoseconds_per_byte);
    // A computed storage has the same bytes each time that it is made.
    for (int g = first, sent = kNone, version = kNone; g < last; ++g) {
      const Gap& gap = usage_.gaps[g];
      if (!away_[g]) continue;
      if (usage_.graph.is_source(storage) ? gap.written != version : sent == kNone) {
        sends_.copies.push_back({g, gap.written + 1, kNone, duration});
        sent = g, version = gap.written;
      }
      if (usage_.ends_in_fetch(gap)) fetches_.copies.push_back({g, gap.right, sent, duration});
    }
  }
  for (Queue* queue : {&sends_, &fetches_}) {
    std::ranges::stable_sort(queue->copies, {}, &Copy::anchor);
    queue->waited_for.assign(usage_.finish() + 1, kNone);
  }
  for (int i = 0; const Copy& send : sends_.copies) send_before_[send.gap] = i++;
  latest_issue_.resize(fetches_.copies.size());
  double latest = plain_clock_.back();
  for (int i = fetches_.copies.size(); i--;) {
    Copy& fetch = fetches_.copies[i];
    if (fetch.send != kNone) fetch.send = send_before_[fetch.send];
    latest_issue_[i] = latest = std::min(latest, plain_clock_[fetch.anchor]) - fetch.duration;
  }
}

void Timing::issue(Queue& queue) {
  Copy& copy = queue.copies[queue.issued++];
  copy.start = step_;
  copy.queued = queue.free_at > clock_;
  copy.arrival = queue.free_at = std::max(queue.free_at, clock_) + copy.duration;
}

void Timing::wait(Queue& queue, int index) {
  Copy& copy = queue.copies[index];
  copy.end = step_;
  if (copy.arrival <= clock_) return;
  stall_ += copy.arrival - clock_;
  clock_ = copy.arrival;
  queue.waited_for[step_] = index;
}

void Timing::run() {
  std::vector<int> departures;  // the gaps that begin with a send
  for (const Copy& send : sends_.copies) departures.push_back(send.gap);
  std::ranges::sort(departures, {}, [&](int g) { return usage_.gaps[g].left; });
  auto departure = departures.begin();
  auto& fetches = fetches_.copies;
  for (std::size_t due = 0; step_ <= usage_.finish(); ++step_) {
    while (sends_.issued < sends_.copies.size() && sends_.copies[sends_.issued].anchor == step_) {
      issue(sends_);
    }
    for (; departure != departures.end() && usage_.gaps[*departure].left < step_; ++departure) {
      const bool in_flight = send_before_[*departure] >= sends_ended_;
      if (in_flight && away_[*departure]) leaving_ += usage_.size(usage_.gaps[*departure]);
    }
    const std::size_t first_due = due;
    double arrived = clock_;
    for (; due < fetches.size() && fetches[due].anchor == step_; ++due) {
      arrived = std::max(arrived, fetches[due].arrival);
    }
    await_sends(arrived);
    while (fetches_.issued < due) issue(fetches_);
    if (step_ < usage_.finish()) {
      for (std::size_t i = first_due; i < due; ++i) arrived = std::max(arrived, fetches[i].arrival);
      issue_fetches(std::max(arrived, clock_) + usage_.graph.cost[usage_.schedule[step_]]);
    }
    for (std::size_t i = first_due; i < due; ++i) wait(fetches_, i);
    if (step_ < usage_.finish()) clock_ += usage_.graph.cost[usage_.schedule[step_]];
  }
}

// Waiting until `free_until` costs nothing, since the step has to wait that long for a fetch.
void Timing::await_sends(double free_until) {
  int needed = step_ == usage_.finish() ? sends_.issued : 0;
  for (const Copy& fetch : std::span(fetches_.copies).subspan(fetches_.issued)) {
    if (fetch.anchor > step_) break;
    needed = std::max(needed, fetch.send + 1);
  }
  for (; sends_ended_ < std::ssize(sends_.copies) && sends_.copies[sends_ended_].start != kNone;
       ++sends_ended_) {
    const Copy& send = sends_.copies[sends_ended_];
    const bool must = sends_ended_ < needed || (leaving_ && loads_.at(step_) + leaving_ > limit_);
    if (!must && send.arrival > free_until) break;
    wait(sends_, sends_ended_);
    const Gap& gap = usage_.gaps[send.gap];
    if (gap.left < step_ && away_[send.gap]) leaving_ -= usage_.size(gap);
  }
}

// No other fetch is issued while this one waits, so the answer stands until the step that refuses.
bool Timing::has_room(const Gap& gap, int from) {
  if (from < blocked_until_) return false;
  const auto is_full = [&](int step) {
    return loads_.most(step, gap.right) > limit_ - usage_.size(gap);
  };
  if (!is_full(from)) return true;
  const auto steps = std::views::iota(from, gap.right);
  blocked_until_ = from + (std::ranges::partition_point(steps, is_full) - steps.begin());
  return false;
}

// `next_chance` is when the next step's copies will be issued.
void Timing::issue_fetches(double next_chance) {
  while (fetches_.issued < fetches_.copies.size() && fetches_.free_at < next_chance &&
         latest_issue_[fetches_.issued] < plain_clock_[step_ + 1]) {
    const Copy& fetch = fetches_.copies[fetches_.issued];
    const Gap& gap = usage_.gaps[fetch.gap];
    const i64 size = usage_.size(gap);
    if (step_ <= gap.left) {
      if (!may_hold_ || !has_room(gap, gap.left + 1)) return;
      loads_.add(gap.left + 1, gap.right, size);
      away_[fetch.gap] = false;
      ++fetches_.issued;
    } else {
      if (fetch.send >= sends_ended_ || !has_room(gap, step_)) return;
      if (leaving_ && loads_.at(step_) + leaving_ + size > limit_) return;
      loads_.add(step_, gap.right, size);
      issue(fetches_);
    }
    blocked_until_ = 0;
  }
}

// Follows the longest chain of steps and copies back from the finish.
void Timing::reprice(LinkPrices& prices, double share) const {
  for (auto* way : {&prices.send, &prices.fetch}) {
    for (double& price : *way) price *= 1 - share;
  }
  int priced_from[2] = {usage_.finish() + 1, usage_.finish() + 1};
  for (int turn = 2 * usage_.finish() + 1; turn >= 0; --turn) {
    const int way = turn % 2;
    const Queue& queue = way ? fetches_ : sends_;
    const int last = queue.waited_for[turn / 2];
    if (last == kNone) continue;
    int first = last;
    while (queue.copies[first].queued) --first;
    const int until = std::min(queue.copies[last].anchor + 1, priced_from[way]);
    priced_from[way] = queue.copies[first].anchor;
    for (int step = priced_from[way]; step < until; ++step)
      (way ? prices.fetch : prices.send)[step] += share;
    turn = 2 * queue.copies[first].start + way;
  }
}

Timetable Timing::timetable() const {
  Timetable timetable;
  std::vector<Gap> away;
  for (std::size_t g = 0; g < away_.size(); ++g) {
    if (!away_[g]) continue;
    away.push_back(usage_.gaps[g]);
    if (!usage_.ends_in_fetch(away.back())) timetable.on_host.push_back(away.back().storage);
  }
  const auto views = usage_.views_to_remake(away);
  auto view = views.begin();
  std::vector<i64> before;  // each step's place in the timetable, ahead of the views that it needs
  for (int step = 0; step <= usage_.finish(); ++step) {
    before.push_back(timetable.schedule.size());
    for (; view != views.end() && view->first == step; ++view)
      timetable.schedule.push_back(view->second);
    if (step < usage_.finish()) timetable.schedule.push_back(usage_.schedule[step]);
  }
  for (const Queue* queue : {&sends_, &fetches_}) {
    for (const Copy& copy : queue->copies) {
      timetable.add({usage_.gaps[copy.gap].storage, queue == &fetches_, before[copy.start],
                     before[copy.end]});
    }
  }
  return timetable;
}

}  // namespace planner
