#include "joint/link.hpp"

#include <bit>

namespace planner {
namespace {

constexpr i64 kCopyWork = 40, kCombineWork = 8;

// A copy cannot be written over in the step that fetches it. Hours of stall rule that out.
constexpr double kProhibitiveStall = 1e13;

}  // namespace

Backlog Backlog::of_copy(double issued, double duration, double due) {
  const double latest = due - duration;
  if (issued <= latest) return {issued, latest, duration, 0};
  return {issued, issued, due - issued, issued - latest};
}

Backlog Backlog::then(const Backlog& next) const {
  const double next_low = next.low - shift, next_high = next.high - shift;
  const double stalls = stall + next.stall;
  if (high < next_low) return {high, high, next.low + next.shift - high, stalls};
  if (low > next_high) return {low, low, next.high + next.shift - low, stalls + low - next_high};
  return {std::max(low, next_low), std::min(high, next_high), shift + next.shift, stalls};
}

Link::Link(const StorageGraph& graph, const LinkTerms& terms, Timeline& timeline)
    : graph_(graph),
      terms_(terms),
      timeline_(timeline),
      leaves_(std::bit_ceil(timeline.windows().size())),
      visits_(graph.storages.size()),
      host_changes_(timeline.windows().size() + 1) {
  for (Queue& queue : queues_) {
    queue.windows.resize(leaves_);
    queue.tree.resize(2 * leaves_);
  }
  set_clocks();
}

void Link::set_clocks() {
  timeline_.set_clocks();
  for (int run : timeline_.repeats()) {
    const int op = timeline_[run].op;
    if (!graph_.is_send(op)) continue;
    update(graph_.reads(op)[0].storage);
    timeline_.work += 2 * kCopyWork;  // these lie far apart in memory
  }
}

int Link::send_of(int storage) const {
  const int op = graph_.storages[storage].send;
  if (op == kNone) return kNone;
  const auto& on_host = timeline_.events(graph_.writes(op)[0]);
  return on_host.empty() ? kNone : on_host.front().run;
}

void Link::forget(int storage) {
  Visit& visit = visits_[storage];
  if (visit.windows.empty()) return;
  host_changes_[visit.windows.front().second] -= terms_.bytes[storage];
  host_changes_[visit.last_window + 1] += terms_.bytes[storage];
  sent_bytes_ -= terms_.bytes[storage];
  for (auto [way, window] : visit.windows) {
    std::erase_if(queues_[way].windows[window],
                  [&](const Copy& c) { return c.storage == storage; });
    queues_[way].stale.push_back(window);
  }
  visit.windows.clear();
}

void Link::add(Way way, int storage, int anchor, double issued, double due) {
  const int window = timeline_.window_of(anchor);
  const Backlog backlog = Backlog::of_copy(issued, terms_.duration(storage), due);
  queues_[way].windows[window].push_back({storage, anchor, backlog});
  queues_[way].stale.push_back(window);
  visits_[storage].windows.emplace_back(way, window);
  timeline_.work += kCopyWork;
}

bool Link::update(int storage) {
  const int send = send_of(storage);
  Visit& visit = visits_[storage];
  if (send == kNone && visit.windows.empty()) return false;
  forget(storage);
  if (send == kNone) return true;

  const auto& events = timeline_.events(storage);
  int writer = kNone;
  for (std::size_t i = 0; i < events.size(); ++i) {
    const int run = events[i].run;
    if (run == send) {
      add(kToHost, storage, writer, end_of(writer), timeline_[run].clock);
      visit.last_window = timeline_.window_of(run);
    } else if (graph_.is_fetch(timeline_[run].op)) {
      const auto& reader = events[i + (i + 1 < events.size() && !events[i + 1].writes())];
      const double issued = timeline_[run].clock, due = timeline_[reader.run].clock;
      const bool too_soon = issued == due && reader.access == Timeline::Access::kOverwrite;
      add(kToDevice, storage, reader.run, issued + too_soon * kProhibitiveStall, due);
      visit.last_window = timeline_.window_of(reader.run);
    } else if (events[i].writes()) {
      writer = run;
    }
  }
  host_changes_[visit.windows.front().second] += terms_.bytes[storage];
  host_changes_[visit.last_window + 1] -= terms_.bytes[storage];
  sent_bytes_ += terms_.bytes[storage];
  timeline_.work += 3 * std::ssize(events);
  return true;
}

void Link::summarise(Queue& queue) {
  auto& nodes = queue.stale;
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  for (int& node : nodes) {
    auto& copies = queue.windows[node];
    std::ranges::sort(copies, {}, [&](const Copy& copy) {
      return std::pair(timeline_.order(copy.anchor), copy.storage);
    });
    Backlog all;
    for (const Copy& copy : copies) all = all.then(copy.backlog);
    queue.tree[node += leaves_] = all;
    timeline_.work += kCopyWork + 2 * kCombineWork * std::ssize(copies);
  }
  while (!nodes.empty() && nodes.front() > 1) {
    for (int& node : nodes) node /= 2;
    nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
    for (int node : nodes) queue.tree[node] = queue.tree[2 * node].then(queue.tree[2 * node + 1]);
    timeline_.work += kCombineWork * (1 + std::ssize(nodes));
  }
  nodes.clear();
}

double Link::stall() {
  for (Queue& queue : queues_) summarise(queue);
  return queues_[kToHost].tree[1].stall + queues_[kToDevice].tree[1].stall;
}

bool Link::host_overflows() {
  if (sent_bytes_ <= terms_.host_budget) return false;
  timeline_.work += std::ssize(host_changes_);
  i64 held = 0;
  return std::ranges::any_of(host_changes_,
                             [&](i64 change) { return (held += change) > terms_.host_budget; });
}

Backlog Link::over_windows(Queue& queue, int first, int last) {
  summarise(queue);
  Backlog head, tail;
  for (first += leaves_, last += leaves_; first < last; first /= 2, last /= 2) {
    if (first % 2) head = head.then(queue.tree[first++]);
    if (last % 2) tail = queue.tree[--last].then(tail);
    timeline_.work += kCombineWork;
  }
  return head.then(tail);
}

double Link::earliest_end(int storage, int writer) {
  const int window = timeline_.window_of(writer);
  Backlog ahead = over_windows(queues_[kToHost], 0, window);
  for (const Copy& copy : queues_[kToHost].windows[window]) {
    if (!timeline_.precedes(writer, copy.anchor)) ahead = ahead.then(copy.backlog);
  }
  return std::max(ahead.busy_until(), end_of(writer)) + terms_.duration(storage);
}

double Link::latest_start(int storage, int reader) {
  const int window = timeline_.window_of(reader);
  Backlog behind = over_windows(queues_[kToDevice], window + 1, leaves_);
  const auto& copies = queues_[kToDevice].windows[window];
  for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
    if (!timeline_.precedes(copy->anchor, reader)) behind = copy->backlog.then(behind);
  }
  return std::min<double>(behind.high, timeline_[reader].clock) - terms_.duration(storage);
}

}  // namespace planner
