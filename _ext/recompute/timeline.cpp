#include "recompute/timeline.hpp"

#include <algorithm>
#include <cmath>

#include "core/interrupt.hpp"

namespace planner {
namespace {

constexpr i64 kEventWork = 25;

}  // namespace

Timeline::Timeline(const StorageGraph& graph, const std::vector<int>& steps)
    : graph_(graph),
      lists_touched_(graph.may_reorder || std::ssize(graph.ops) > graph.finish() + 1),
      runs_(graph.finish() + 1),
      orders_(runs_.size()),
      events_(graph.storages.size()),
      view_costs_(graph.storages.size(), kNone),
      view_seen_(graph.ops.size(), kNone),
      storage_touched_(graph.storages.size()) {
  const int stages_per_window = std::max(1.0, std::sqrt(graph.finish()) * 0.18);
  const int windows = graph.finish() / stages_per_window + 1;
  members_.resize(windows);
  windows_.resize(windows);
  trial_windows_.resize(windows);
  window_touched_.resize(windows);

  int stage = 0;
  std::vector<char> started(graph.finish() + 1);
  for (int op : steps) {
    const int run = op <= graph.finish() && !started[op] ? op : runs_.size();
    if (is_repeat(run)) new_run();
    runs_[run].op = op;
    runs_[run].stage = stage;
    members_[stage / stages_per_window].push_back(run);
    if (is_repeat(run)) {
      edits_.push_back({Edit::kInserted, run});
      continue;
    }
    ++stage;
    started[op] = true;
    first_runs_.push_back(op);
    for (const auto& read : graph.reads(op)) {
      if (read.view != kNone) view_costs_[read.storage] = 0;
    }
  }
  for (int w = 0; w < windows; ++w) {
    poll_interrupt();
    // A window must not become empty, so where first runs can leave, an idle run closes it.
    const std::size_t real = members_[w].size();
    if (graph.may_reorder && w + 1 < windows) {
      const int idle = members_[w].emplace_back(new_run());
      runs_[idle] = {.op = graph.finish(), .stage = (w + 1) * stages_per_window, .present = true};
    }
    spread_orders(w);
    for (int run : std::span(members_[w]).first(real)) link(run);
  }
  windows_[0].entry = graph.ops[0].arriving;  // whichever operator runs first
  cost_change();
  measure([](int, i64, i64) {});
  commit();
}

std::vector<int> Timeline::steps() const {
  std::vector<int> steps;
  steps.reserve(graph_.ops.size() + repeats_.size());
  for (const auto& members : members_) {
    for (int run : members) {
      if (runs_[run].op != graph_.finish()) steps.push_back(runs_[run].op);
    }
  }
  steps.push_back(graph_.finish());
  return steps;
}

i64 Timeline::peak() const {
  i64 highest = windows_[0].peak();
  for (const Window& window : windows_) highest = std::max(highest, window.peak());
  return highest;
}

int Timeline::index_in_window(int run) const {
  const auto& members = members_[window_of(run)];
  const auto order = [&](int member) { return orders_[member]; };
  return std::ranges::lower_bound(members, orders_[run], {}, order) - members.begin();
}

int Timeline::successor(int run) const {
  if (run == graph_.finish()) return run;
  const int w = window_of(run), next = index_in_window(run) + 1;
  return next < std::ssize(members_[w]) ? members_[w][next] : members_[w + 1].front();
}

int Timeline::predecessor(int run) const {
  if (run == members_[0].front()) return run;
  const int w = window_of(run), index = index_in_window(run);
  return index ? members_[w][index - 1] : members_[w - 1].back();
}

void Timeline::spread_orders(int window) {
  const u64 gap = (u64{1} << kRankBits) / (members_[window].size() + 1);
  u64 order = static_cast<u64>(window) << kRankBits;
  for (int run : members_[window]) orders_[run] = order += gap;
  work += std::ssize(members_[window]);
}

int Timeline::new_run() {
  if (unused_runs_.empty()) {
    runs_.emplace_back();
    orders_.emplace_back();
    return runs_.size() - 1;
  }
  const int run = unused_runs_.back();
  unused_runs_.pop_back();
  return run;
}

void Timeline::place(int run, int before) {
  const int w = window_of(before), index = index_in_window(before);
  auto& members = members_[w];
  const u64 low = index ? orders_[members[index - 1]] : static_cast<u64>(w) << kRankBits;
  const u64 gap = orders_[before] - low;
  orders_[run] = low + gap / 4;
  runs_[run].clock = runs_[before].clock;
  runs_[run].stage = runs_[before].stage;
  members.insert(members.begin() + index, run);
  if (gap < 4) spread_orders(w);
  link(run);
  work += 2 * kEventWork;
}

void Timeline::hand_over_place(int from, int to) {
  members_[window_of(from)][index_in_window(from)] = to;
  orders_[to] = orders_[from];
  runs_[to].clock = runs_[from].clock;
  runs_[to].stage = runs_[from].stage;
  work += kEventWork;
}

int Timeline::insert(int op, int before) {
  const int run = new_run();
  runs_[run] = {.op = op};
  place(run, before);
  edits_.push_back({Edit::kInserted, run});
  return run;
}

void Timeline::erase(int run) {
  unlink(run);
  edits_.push_back({Edit::kErased, run});
}

void Timeline::move(int run, int before) {
  unlink(run);
  const int marker = new_run();
  runs_[marker] = {.op = graph_.finish()};
  hand_over_place(run, marker);
  place(run, before);
  edits_.push_back({Edit::kMoved, run, marker});
}

void Timeline::set_clocks() {
  i64 clock = 0;
  for (const auto& members : members_) {
    for (int id : members) {
      Run& run = runs_[id];
      run.clock = clock;
      if (run.op < graph_.finish()) clock += std::min(graph_.ops[run.op].cost, kForever - clock);
    }
    work += 3 * std::ssize(members);
  }
}

void Timeline::link(int id) {
  Run& run = runs_[id];
  const auto& op = graph_.ops[run.op];
  const bool repeat = is_repeat(id);
  run.present = true;
  run.rise = run.net = op.made + (repeat || id == 0 ? 0 : op.arriving);
  if (repeat) cost_change_ += op.cost;
  touch_window(window_of(id));
  for (const auto& read : graph_.reads(run.op)) {
    if (repeat && !read.repeated) continue;
    add_event(read.storage, {id, read.view, read.overwrites ? Access::kOverwrite : Access::kRead});
  }
  for (int storage : graph_.writes(run.op)) add_event(storage, {id, kNone, Access::kWrite});
}

void Timeline::unlink(int id) {
  Run& run = runs_[id];
  for (const auto& read : graph_.reads(run.op)) {
    if (read.repeated || !is_repeat(id)) remove_event(read.storage, id);
  }
  for (int storage : graph_.writes(run.op)) remove_event(storage, id);
  run.present = false;
  run.rise = run.net = 0;
  if (is_repeat(id)) cost_change_ -= graph_.ops[run.op].cost;
  touch_window(window_of(id));
}

// An event frees its copy exactly when a write, or nothing, comes next.
void Timeline::add_event(int storage, Event event) {
  auto& events = events_[storage];
  const i64 size = graph_.storages[storage].size;
  const auto next = events.begin() + events_before(storage, event.run);
  const bool frees = next == events.end() || next->writes();
  if (frees) release(event, size);
  if (next != events.begin() && frees != event.writes()) release(next[-1], frees ? -size : size);
  events.insert(next, event);
  touch_storage(storage);
}

void Timeline::remove_event(int storage, int run) {
  auto& events = events_[storage];
  const i64 size = graph_.storages[storage].size;
  const auto event = events.begin() + events_before(storage, run);
  const bool frees = event + 1 == events.end() || event[1].writes();
  if (frees) release(*event, -size);
  if (event != events.begin() && frees != event->writes()) release(event[-1], frees ? size : -size);
  events.erase(event);
  touch_storage(storage);
}

void Timeline::release(Event event, i64 bytes) {
  Run& run = runs_[event.run];
  run.net -= bytes;
  if (event.access == Access::kOverwrite) run.rise -= bytes;
  touch_window(window_of(event.run));
}

void Timeline::touch_window(int window) {
  window_touched_[window] = true;
  first_touched_ = std::min(first_touched_, window);
  last_touched_ = std::max(last_touched_, window);
}

void Timeline::touch_storage(int storage) {
  work += kEventWork + std::ssize(events_[storage]) / 8;
  const bool has_views = view_costs_[storage] != kNone;
  if (!(has_views || lists_touched_) || std::exchange(storage_touched_[storage], true)) return;
  touched_.push_back(storage);
  if (has_views) trial_view_costs_.emplace_back(storage, 0);
}

// A new copy needs the views that were first made before it and are read from it.
i64 Timeline::view_cost(int storage) {
  i64 cost = 0;
  u64 written = 0;
  for (const Event& event : events_[storage]) {
    if (event.writes()) ++copies_seen_, written = orders_[event.run];
    for (int v = event.view; v != kNone && orders_[v] < written && view_seen_[v] != copies_seen_;
         v = graph_.ops[v].parent_view) {
      view_seen_[v] = copies_seen_;
      cost += graph_.ops[v].cost;
      work += 4;
    }
  }
  work += 4 * std::ssize(events_[storage]);
  return cost;
}

i64 Timeline::cost_change() {
  for (auto& [storage, cost] : trial_view_costs_) {
    cost = view_cost(storage);
    cost_change_ += cost - view_costs_[storage];
  }
  return cost_change_;
}

Timeline::Window Timeline::scan(int w) {
  Window window{.rise = std::numeric_limits<i64>::min()};
  for (int id : members_[w]) {
    const Run& run = runs_[id];
    const i64 load = window.net + run.rise;
    const bool higher = (load > window.rise) & run.present;
    window.rise = higher ? load : window.rise;
    window.peak_run = higher ? id : window.peak_run;
    window.net += run.net;
  }
  work += 10 + 3 * std::ssize(members_[w]) / 2;
  return window;
}

double Timeline::overflow(int window, i64 room, i64 toll) {
  double squares = 0;
  for (int id : members_[window]) {
    const Run& run = runs_[id];
    if (run.rise > room && run.present) {
      const double over = run.rise - room + toll;
      squares += over * over;
    }
    room -= run.net;
  }
  work += 10 + 3 * std::ssize(members_[window]) / 2;
  return std::sqrt(squares);
}

void Timeline::commit() {
  cost_ += cost_change_;
  for (auto [storage, cost] : trial_view_costs_) view_costs_[storage] = cost;
  for (auto [kind, run, marker] : edits_) {
    if (kind == Edit::kMoved) {
      discard(marker);
    } else if (kind == Edit::kInserted) {
      runs_[run].slot = repeats_.size();
      repeats_.push_back(run);
    } else {
      runs_[repeats_[runs_[run].slot] = repeats_.back()].slot = runs_[run].slot;
      repeats_.pop_back();
      discard(run);
    }
  }
  i64 load = last_touched_ == kNone ? 0 : windows_[first_touched_].entry;
  for (int w = first_touched_; w <= last_touched_; ++w) {
    if (window_touched_[w]) windows_[w] = trial_windows_[w];
    windows_[w].entry = load;
    load += windows_[w].net;
  }
  end_trial();
}

void Timeline::roll_back() {
  for (auto edit = edits_.rbegin(); edit != edits_.rend(); ++edit) {
    if (edit->kind != Edit::kErased) unlink(edit->run);
    if (edit->kind == Edit::kInserted) {
      discard(edit->run);
      continue;
    }
    if (edit->kind == Edit::kMoved) {
      auto& members = members_[window_of(edit->run)];
      members.erase(members.begin() + index_in_window(edit->run));
      hand_over_place(edit->marker, edit->run);
      unused_runs_.push_back(edit->marker);
    }
    link(edit->run);
  }
  end_trial();
}

void Timeline::discard(int run) {
  auto& members = members_[window_of(run)];
  members.erase(members.begin() + index_in_window(run));
  unused_runs_.push_back(run);
  work += kEventWork;
}

void Timeline::end_trial() {
  for (int storage : touched_) storage_touched_[storage] = false;
  touched_.clear();
  for (int w = first_touched_; w <= last_touched_; ++w) window_touched_[w] = false;
  trial_view_costs_.clear();
  edits_.clear();
  first_touched_ = windows_.size();
  last_touched_ = kNone;
  cost_change_ = 0;
}

}  // namespace planner
