// A schedule that can be edited on trial: add, remove and move runs, see what that does to cost and
// memory, then commit or roll back.
//
// Every read takes the newest copy, and a copy is freed after its last read, so any set of repeats
// is a valid schedule. Runs are grouped into O(sqrt n) windows, and an edit rescans only the
// windows that it touches.
#pragma once

#include <algorithm>
#include <vector>

#include "recompute/storage_graph.hpp"

namespace planner {

class Timeline {
 public:
  // Run j, up to the finish, is the first run of operator j. Later ones are repeats.
  struct Run {
    i64 rise = 0;   // the load while it runs, less the load before it
    i64 net = 0;    // the load after it, less the load before it
    i64 clock = 0;  // when it starts, as of `set_clocks`; if placed since, when its successor does
    int op = 0,
        stage = 0;     // the stage counts first runs before it, in the order that it began with
    int slot = kNone;  // in `repeats()`
    bool present = false;
  };

  enum class Access : char { kWrite, kRead, kOverwrite };
  struct Event {
    int run, view;
    Access access;
    bool writes() const { return access == Access::kWrite; }
  };

  struct Window {
    i64 net = 0, rise = 0;  // as for a run
    i64 entry = 0;          // the load before it
    int peak_run = 0;
    i64 peak() const { return entry + rise; }
  };

  Timeline(const StorageGraph& graph, const std::vector<int>& steps);
  std::vector<int> steps() const;

  const Run& operator[](int run) const { return runs_[run]; }
  bool is_repeat(int run) const { return run > graph_.finish(); }
  // It rises along the schedule, and its high bits are the window.
  u64 order(int run) const { return orders_[run]; }
  bool precedes(int a, int b) const { return orders_[a] < orders_[b]; }
  int window_of(int run) const { return orders_[run] >> kRankBits; }
  int first_run_of_stage(int stage) const { return first_runs_[stage]; }
  // Whether the operator may be repeated just before a run.
  bool can_repeat(int op, int before) const {
    return op < graph_.finish() && precedes(op, before) &&
           !precedes(graph_.ops[op].last_stage, before);
  }
  const std::vector<int>& members(int window) const { return members_[window]; }
  int successor(int run) const;
  int predecessor(int run) const;

  // A storage's writes and reads in order, and how many of them come before a run.
  const std::vector<Event>& events(int storage) const { return events_[storage]; }
  int events_before(int storage, int run) const;

  // These describe the schedule as last committed.
  const std::vector<int>& repeats() const { return repeats_; }
  const std::vector<Window>& windows() const { return windows_; }
  i64 cost() const { return cost_; }
  i64 peak() const;

  int insert(int op, int before);
  void erase(int run);
  void move(int run, int before);  // the caller keeps each read after a write

  // Where runs may move or be transfers: the storages whose events the trial has changed.
  const std::vector<int>& touched() const { return touched_; }
  void set_clocks();

  // After the edits of a trial, call these two once each, in this order. `changed` is told each
  // window whose peak may have moved: (window, load before it, its peak).
  i64 cost_change();
  void measure(auto changed);

  // The Euclidean norm of the amounts by which a window's runs exceed `room`, as edited so far.
  // Each such amount counts `toll` more.
  double overflow(int window, i64 room, i64 toll);

  void commit();  // needs `measure`
  void roll_back();

  i64 work = 0;  // roughly nanoseconds, but counted, so the same on every machine

 private:
  static constexpr int kRankBits = 40;
  static constexpr std::size_t kFewEvents = 8;  // counting them beats a search's branches

  struct Edit {
    enum { kInserted, kErased, kMoved } kind;
    int run;
    int marker = kNone;  // an absent run that keeps the place which a moved one left
  };

  int new_run();
  void place(int run, int before);
  void hand_over_place(int from, int to);

  void link(int run);
  void unlink(int run);
  void add_event(int storage, Event event);
  void remove_event(int storage, int run);
  void release(Event event, i64 bytes);
  void touch_window(int window);
  void touch_storage(int storage);
  int index_in_window(int run) const;
  void spread_orders(int window);
  void discard(int run);
  void end_trial();
  Window scan(int window);
  i64 view_cost(int storage);

  const StorageGraph& graph_;
  const bool lists_touched_;
  std::vector<Run> runs_;
  std::vector<u64> orders_;  // apart from the runs, since most of a search only compares these
  std::vector<int> unused_runs_, repeats_, first_runs_, touched_;
  std::vector<std::vector<Event>> events_;
  std::vector<std::vector<int>> members_;  // of each window; an erased run stays until the commit
  std::vector<Window> windows_, trial_windows_;
  std::vector<i64> view_costs_;  // of each storage; kNone where it has no view operator
  std::vector<i64> view_seen_;   // the copy for which each view operator was last counted
  i64 cost_ = 0, copies_seen_ = 0;

  std::vector<Edit> edits_;
  std::vector<char> window_touched_, storage_touched_;
  std::vector<std::pair<int, i64>> trial_view_costs_;
  int first_touched_ = 0, last_touched_ = kNone;
  i64 cost_change_ = 0;
};

inline int Timeline::events_before(int storage, int run) const {
  const auto& events = events_[storage];
  const auto is_before = [&](const Event& event) { return precedes(event.run, run); };
  if (events.size() <= kFewEvents) return std::ranges::count_if(events, is_before);
  return std::ranges::partition_point(events, is_before) - events.begin();
}

void Timeline::measure(auto changed) {
  i64 shift = 0;
  for (int w = first_touched_; w <= last_touched_; ++w) {
    const Window& old = windows_[w];
    if (window_touched_[w]) {
      const Window& trial = trial_windows_[w] = scan(w);
      changed(w, old.entry + shift, old.entry + shift + trial.rise);
      shift += trial.net - old.net;
    } else if (shift) {
      changed(w, old.entry + shift, old.peak() + shift);
    }
  }
  work += 2 * (last_touched_ - first_touched_ + 1);
}

}  // namespace planner
