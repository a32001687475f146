#include "streaming/usage.hpp"

#include <algorithm>
#include <numeric>

#include "core/interrupt.hpp"
#include "core/lifetimes.hpp"

namespace planner {
namespace {

// It needs nothing but one storage, and makes nothing but views of that.
bool only_views(const Graph& graph, i64 op) {
  if (graph.inputs[op].empty() || !graph.updates[op].empty()) return false;
  const auto same = [&](i64 b) { return graph.storage[b] == graph.storage[graph.inputs[op][0]]; };
  return std::ranges::all_of(graph.inputs[op], same) &&
         std::ranges::all_of(graph.outputs[op], same);
}

bool overwrites(const Graph& graph, i64 op, i64 storage) {
  return std::ranges::any_of(graph.outputs[op], [&](i64 b) {
    return graph.overwrites[b] != kNone && graph.storage[graph.overwrites[b]] == storage;
  });
}

}  // namespace

Usage::Usage(const Graph& graph, i64 unit, std::vector<i64> steps, Column sources)
    : graph(graph), unit(unit), schedule(std::move(steps)), first_run_(graph.ops()) {
  for (int step = finish(); step--;) first_run_[schedule[step]] = step;
  find_loads();
  find_gaps(sources);
}

void Usage::for_each_read(int step, auto visit) const {
  if (step == finish()) {
    for (i64 b = 0; b < graph.buffers(); ++b) {
      if (graph.keep[b] && !graph.is_source(graph.storage[b])) visit(b);
    }
    return;
  }
  const i64 op = schedule[step];
  for (i64 b : graph.inputs[op]) {
    if (first_run_[op] == step || !graph.changes(op, b)) visit(b);
  }
  for (i64 b : graph.outputs[op]) {  // a view is made of the copy that is there
    if (graph.producer[graph.storage[b]] != op) visit(graph.storage[b]);
  }
}

void Usage::find_loads() {
  const Copies copies = find_copies(graph, schedule, Release::kAfterLastRead);
  loads.assign(finish() + 2, 0);
  const auto hold = [&](i64 storage, i64 start, i64 end) {
    loads[start] += round_up(graph.size[storage], unit);
    loads[end] -= round_up(graph.size[storage], unit);
  };
  for (std::size_t copy = 0; copy < copies.buffer.size(); ++copy) {
    const bool in_place = copies.written_over[copy] != kNone;
    hold(copies.buffer[copy], copies.start[copy] + in_place,
         std::min<i64>(copies.end[copy], finish()));
  }
  std::vector<char> kept(graph.buffers());
  for (i64 b = 0; b < graph.buffers(); ++b) kept[graph.storage[b]] |= graph.keep[b] != 0;
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (graph.external[b]) {
      hold(b, 0, finish() + 1);
    } else if (kept[b] || (graph.is_source(b) && graph.source_end(b) >= graph.ops())) {
      hold(b, finish(), finish() + 1);
    }
  }
  loads.pop_back();
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
}

void Usage::find_gaps(Column sources) {
  struct History {
    bool may_leave = false;
    int used = kNone, written = kNone;
    std::vector<Gap> gaps;
  };
  std::vector<History> histories(graph.buffers());
  for (i64 b = 0; b < graph.buffers(); ++b) {
    histories[b].may_leave = !graph.is_view(b) && !graph.is_source(b) && graph.size[b] > 0;
  }
  for (i64 i = 0; i < sources.size(); ++i) {
    histories[sources[i]].may_leave =
        graph.may_live_on_host(sources[i]) && graph.size[sources[i]] > 0;
  }
  // For each view: the last step at which it was known to be of the copy on the device, and the
  // earliest first run among the operators that would make it again, or kNone if they cannot.
  std::vector<int> fresh_at(graph.buffers()), remade_from(graph.buffers(), kNone);

  for (int step = 0; step <= finish(); ++step) {
    poll_interrupt(step);
    const i64 op = step < finish() ? schedule[step] : kNone;
    for_each_read(step, [&](i64 b) {
      const int storage = graph.storage[b];
      History& history = histories[storage];
      if (!history.may_leave) return;
      const bool is_source = graph.is_source(storage),
                 is_first = is_source && history.used == kNone;
      if (is_first || step - history.used > 1) {
        // A copy cannot be written over in the step that fetches it.
        const int due = step - (!is_source && op != kNone && overwrites(graph, op, storage));
        if (is_first || due - history.used > 1) {
          history.gaps.push_back({storage, history.used, due, history.written});
        }
      }
      history.used = step;
      if (!is_made_view(b)) return;
      const bool updated_since = is_source && history.written >= remade_from[b];
      if (remade_from[b] == kNone || updated_since) {
        while (!history.gaps.empty() && history.gaps.back().left >= fresh_at[b])
          history.gaps.pop_back();
      }
      fresh_at[b] = step;
    });
    if (op == kNone) break;

    int from = graph.repeatable(op) && only_views(graph, op) ? first_run_[op] : kNone;
    for (i64 b : graph.inputs[op]) from = is_made_view(b) ? std::min(from, remade_from[b]) : from;
    for (i64 b : graph.outputs[op]) {
      fresh_at[b] = step;
      remade_from[b] = from;
      if (!graph.is_view(b)) histories[b].used = histories[b].written = step;
    }
    for (i64 b : graph.updates[op]) {
      if (first_run_[op] == step) histories[graph.storage[b]].written = step;
    }
  }

  for (int b = 0; b < graph.buffers(); ++b) {
    History& history = histories[b];
    if (!history.may_leave) continue;
    if (graph.is_source(b))
      history.gaps.push_back({b, history.used, finish() + 1, history.written});
    if (history.gaps.empty()) continue;
    storages.emplace_back(gaps.size(), gaps.size() + history.gaps.size());
    gaps.insert(gaps.end(), history.gaps.begin(), history.gaps.end());
  }
}

std::vector<std::pair<int, int>> Usage::views_to_remake(std::span<const Gap> away) const {
  std::vector<Gap> arrivals(away.begin(), away.end());
  std::ranges::sort(arrivals, {}, &Gap::right);
  auto arrival = arrivals.begin();
  std::vector<int> fetched_at(graph.buffers(), kNone), last_run(graph.ops(), kNone), pending;
  const auto is_stale = [&](i64 b) {
    return is_made_view(b) && last_run[graph.producer[b]] < fetched_at[graph.storage[b]];
  };
  std::vector<std::pair<int, int>> remade;
  for (int step = 0; step <= finish(); ++step) {
    for (; arrival != arrivals.end() && arrival->right == step; ++arrival) {
      fetched_at[arrival->storage] = step;
    }
    for_each_read(step, [&](i64 b) {
      if (is_stale(b)) pending.push_back(graph.producer[b]);
      while (!pending.empty()) {
        const auto inputs = graph.inputs[pending.back()];
        if (const auto base = std::ranges::find_if(inputs, is_stale); base != inputs.end()) {
          pending.push_back(graph.producer[*base]);
          continue;
        }
        remade.emplace_back(step, pending.back());
        last_run[pending.back()] = step;
        pending.pop_back();
      }
    });
    if (step < finish()) last_run[schedule[step]] = step;
  }
  return remade;
}

}  // namespace planner
