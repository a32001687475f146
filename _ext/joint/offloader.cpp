#include "joint/offloader.hpp"

#include <algorithm>
#include <ranges>

#include "core/interrupt.hpp"

namespace planner {
namespace {

constexpr i64 kSearchWork = 60;

// In typical storages. Smaller ones free next to nothing, and each would be one more real copy.
constexpr double kSmallestFilled = 1.0 / 16;

}  // namespace

int Offloader::run_at(double clock) const {
  const auto is_early = [&](int run) { return timeline_[run].clock < clock; };
  const auto windows = std::views::iota(0, static_cast<int>(timeline_.windows().size()));
  const auto window = std::ranges::partition_point(
      windows, [&](int w) { return is_early(timeline_.members(w).back()); });
  timeline_.work += kSearchWork;
  if (window == windows.end()) return graph_.finish();
  return *std::ranges::partition_point(timeline_.members(*window), is_early);
}

bool Offloader::offload(int storage, int event, bool may_stall) {
  const auto& events = timeline_.events(storage);
  const int send_op = graph_.storages[storage].send, sent = link_.send_of(storage);
  if (send_op == kNone || event + 1 >= std::ssize(events) || events[event + 1].writes())
    return false;
  const int after = events[event].run, reader = events[event + 1].run;
  if (sent != kNone && timeline_.precedes(after, sent)) return false;
  if (graph_.is_fetch(timeline_[after].op)) return false;

  // Each transfer gets all the time in which memory is not short, which leaves room for others.
  const auto& windows = timeline_.windows();
  const i64 short_above = budget_ - graph_.storages[storage].size;
  int first = kNone, last = kNone, highest = kNone;
  for (int w = timeline_.window_of(after); w <= timeline_.window_of(reader);
       ++w, ++timeline_.work) {
    if (windows[w].peak() <= short_above) continue;
    if (first == kNone) first = w;
    if (highest == kNone || windows[w].peak() > windows[highest].peak()) highest = w;
    last = w;
  }
  if (first == kNone) return false;
  const auto earlier = [&](int a, int b) { return timeline_.precedes(a, b) ? a : b; };
  const auto later = [&](int a, int b) { return timeline_.precedes(a, b) ? b : a; };

  const int soonest = timeline_.successor(after);
  int gone = later(soonest, timeline_.members(first).front());
  int back = earlier(reader, timeline_.successor(timeline_.members(last).back()));
  if (sent == kNone) {
    while (!events[event].writes()) --event;
    gone = later(gone, run_at(link_.earliest_end(storage, events[event].run)));
  }
  const double start = link_.latest_start(storage, reader);
  const int in_time = run_at(start);
  back = earlier(back, timeline_[in_time].clock > start ? timeline_.predecessor(in_time) : in_time);
  if (may_stall) {
    const int peak =
        earlier(later(windows[highest].peak_run, soonest), timeline_.predecessor(reader));
    gone = later(soonest, earlier(gone, peak));
    back = later(back, timeline_.successor(peak));
  }
  if (!timeline_.precedes(gone, back)) return false;
  if (sent == kNone) timeline_.insert(send_op, gone);
  timeline_.insert(send_op + 1, back);
  return true;
}

// Commits the trial if it adds no more than this cost, and takes no window over this many bytes.
bool Offloader::settle(double most_cost, i64 most_bytes) {
  const std::vector<int> touched = timeline_.touched();
  const double stall = link_.stall();
  for (int storage : touched) link_.update(storage);
  bool accepted =
      timeline_.cost_change() + link_.stall() - stall <= most_cost && !link_.host_overflows();
  if (accepted) timeline_.measure([&](int, i64, i64 peak) { accepted &= peak <= most_bytes; });
  if (accepted) {
    timeline_.commit();
  } else {
    timeline_.roll_back();
    for (int storage : touched) link_.update(storage);
  }
  return accepted;
}

bool Offloader::exceeds_between(int after, int before, i64 bytes) const {
  const auto& windows = timeline_.windows();
  const auto first = windows.begin() + timeline_.window_of(after);
  const auto last = windows.begin() + timeline_.window_of(before) + 1;
  return std::any_of(first, last, [&](const auto& window) {
    return window.peak() > bytes && timeline_.precedes(after, window.peak_run) &&
           timeline_.precedes(window.peak_run, before);
  });
}

void Offloader::fill(double price, const Annealing& settings) {
  const double smallest = kSmallestFilled * typical_size(graph_);
  for (int stage = 0; stage < graph_.finish(); ++stage) {
    for (int storage : graph_.writes(timeline_.first_run_of_stage(stage))) {
      const i64 size = graph_.storages[storage].size;
      if (size < smallest) continue;
      poll_interrupt();
      if (settings.is_late()) return;
      const auto& events = timeline_.events(storage);
      for (int event = 0; event + 1 < std::ssize(events); ++event) {
        if (!exceeds_between(events[event].run, events[event + 1].run, budget_)) continue;
        if (offload(storage, event, false)) settle(price * size, kForever);
      }
    }
  }
}

void Offloader::prune(const Annealing& settings) {
  std::vector<int> fetches = timeline_.repeats();
  std::erase_if(fetches, [&](int run) { return !graph_.is_fetch(timeline_[run].op); });
  const auto size = [&](int run) { return std::pair(graph_.ops[timeline_[run].op].made, run); };
  std::ranges::sort(fetches, {}, size);
  const i64 most_bytes = std::max(budget_, timeline_.peak());
  for (int fetch : fetches) {
    poll_interrupt();
    if (settings.is_late()) return;
    const int op = timeline_[fetch].op, storage = graph_.writes(op)[0];
    const int left = timeline_.events(storage)[timeline_.events_before(storage, fetch) - 1].run;
    if (exceeds_between(left, fetch, most_bytes - graph_.ops[op].made)) continue;
    const auto& on_host = timeline_.events(graph_.reads(op)[0].storage);
    timeline_.erase(fetch);
    if (on_host.size() == 1) timeline_.erase(on_host.front().run);
    settle(0, most_bytes);
  }
}

}  // namespace planner
