#include "recompute/storage_graph.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/interrupt.hpp"

namespace planner {
namespace {

bool lasts_to_finish(const Graph& graph, i64 storage) {
  return graph.is_source(storage) &&
         (graph.external[storage] || graph.source_end(storage) >= graph.ops());
}

}  // namespace

std::vector<i64> repeat_deadlines(const Graph& graph) {
  std::vector<i64> deadline(graph.ops()), next_update(graph.buffers(), graph.ops());
  for (i64 op = graph.ops() - 1; op >= 0; --op) {
    for (i64 updated : graph.updates[op]) next_update[graph.storage[updated]] = op;
    deadline[op] = graph.repeatable(op) ? graph.ops() : op;
    for (i64 input : graph.inputs[op]) {
      if (deadline[op] == op || skipped_by_repeat(graph, op, input)) continue;
      deadline[op] = std::min(deadline[op], next_update[graph.storage[input]]);
    }
  }
  return deadline;
}

StorageGraph::StorageGraph(const Graph& graph, i64 unit)
    : ops(graph.ops() + 1), storages(graph.buffers()), finish_(graph.ops()) {
  const std::vector<i64> deadlines = repeat_deadlines(graph);
  for (int op = 0; op < finish(); ++op) {
    ops[op].cost = std::max<i64>(graph.cost[op], 1);
    ops[op].deadline = ops[op].last_stage = deadlines[op];
  }
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (graph.is_view(b)) continue;
    Storage& storage = storages[b];
    storage.size = round_up(graph.size[b], unit);
    storage.producer = graph.producer[b];
    if (graph.is_source(b)) {
      storage.born = graph.external[b] ? 0 : graph.source_start(b);
      ops[storage.born].arriving += storage.size;
    } else {
      storage.born = storage.last_use = storage.producer;
      ops[storage.born].made += storage.size;
    }
  }
  std::vector<int> view_op(graph.buffers(), kNone);
  add_views(graph, view_op);
  add_accesses(graph, view_op);
}

// A view operator can follow its storage to a new copy if it needs nothing but that storage.
void StorageGraph::add_views(const Graph& graph, std::vector<int>& view_op) {
  for (int op = 0; op < finish(); ++op) {
    const auto outputs = graph.outputs[op];
    if (outputs.empty()) continue;
    const i64 storage = graph.storage[outputs[0]];
    i64 base = kNone;
    bool follows = ops[op].deadline == finish();
    for (i64 input : graph.inputs[op]) {
      if (lasts_to_finish(graph, graph.storage[input])) continue;
      follows &= graph.storage[input] == storage && (base == kNone || base == input);
      base = input;
    }
    follows &= base != kNone &&
               std::ranges::all_of(outputs, [&](i64 b) { return graph.storage[b] == storage; });
    ops[op].follows = follows;
    if (follows) ops[op].parent_view = view_op[base];
    for (i64 output : outputs) {
      const int maker = storages[graph.storage[output]].producer;
      if (maker == kNone || maker == op) continue;
      if (follows) {
        view_op[output] = op;
      } else {
        ops[maker].last_stage = std::min(ops[maker].last_stage, op);
      }
    }
  }
}

void StorageGraph::add_accesses(const Graph& graph, const std::vector<int>& view_op) {
  // Besides their inputs, operators hold the sources that end with them, and what is kept.
  std::vector<std::pair<i64, i64>> held;
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (lasts_to_finish(graph, graph.storage[b])) continue;
    if (graph.is_source(b)) held.emplace_back(graph.source_end(b) - 1, b);
    if (graph.keep[b]) held.emplace_back(finish(), b);
  }
  std::ranges::sort(held);
  auto next_held = held.begin();

  std::vector<int> overwritten_by(graph.buffers(), kNone), allowed_by = overwritten_by;
  first_read_ = first_write_ = {0};
  for (int op = 0; op <= finish(); ++op) {
    poll_interrupt(op);
    const auto read = [&](i64 buffer, bool repeated) {
      const int storage = graph.storage[buffer];
      if (lasts_to_finish(graph, storage)) return;
      reads_.push_back({storage, view_op[buffer], overwritten_by[storage] == op, repeated,
                        allowed_by[storage] == op});
      if (storage != buffer && graph.producer[buffer] != kNone && view_op[buffer] == kNone) {
        storages[storage].views_follow = false;
      }
      storages[storage].last_use = op;
    };
    if (op < finish()) {
      for (i64 output : graph.outputs[op]) {
        if (graph.is_view(output)) continue;
        writes_.push_back(output);
        if (graph.overwrites[output] == kNone) continue;
        const i64 old = graph.storage[graph.overwrites[output]];
        if (graph.is_source(old)) continue;
        const auto [low, high] = std::minmax({graph.offset[old], graph.offset[output]});
        if (low == high) overwritten_by[old] = op;
        if (low == high || low == kNone) allowed_by[old] = op;
      }
      for (i64 input : graph.inputs[op]) read(input, !skipped_by_repeat(graph, op, input));
    }
    for (; next_held != held.end() && next_held->first == op; ++next_held) {
      read(next_held->second, false);
    }
    const auto own = std::span(reads_).subspan(first_read_.back());
    std::ranges::sort(own, {},
                      [](const Read& r) { return std::tuple(r.storage, r.view, !r.repeated); });
    const auto twice =
        std::ranges::unique(own, {}, [](const Read& r) { return std::pair(r.storage, r.view); });
    reads_.resize(reads_.size() - twice.size());
    first_read_.push_back(reads_.size());
    first_write_.push_back(writes_.size());
  }
}

void StorageGraph::allow_transfer(int storage) {
  const int on_host = storages.size();
  storages[storage].send = ops.size();
  storages.push_back({.producer = storages[storage].send});
  for (auto [from, to] : {std::pair(storage, on_host), std::pair(on_host, storage)}) {
    ops.push_back({.cost = 1, .made = storages[to].size});
    reads_.push_back({from, kNone, false, true});
    writes_.push_back(to);
    first_read_.push_back(reads_.size());
    first_write_.push_back(writes_.size());
  }
}

std::vector<int> StorageGraph::recorded_steps() const {
  std::vector<int> steps(finish_ + 1);
  std::iota(steps.begin(), steps.end(), 0);
  return steps;
}

// Walks backwards, so the first read that it meets of each copy is the last.
std::vector<i64> StorageGraph::loads(const std::vector<int>& steps) const {
  std::vector<char> first_run(steps.size()), needed(storages.size());
  for (int step = 0, stage = 0; step < std::ssize(steps); ++step) {
    stage += first_run[step] = steps[step] == stage;
  }
  i64 held = 0;
  for (const Storage& storage : storages) held += storage.last_use == kNone ? storage.size : 0;
  std::vector<i64> loads(steps.size());
  for (int step = steps.size(); step--;) {
    const int op = steps[step];
    i64 shared = 0;
    for (int s : writes(op)) held += std::exchange(needed[s], false) ? 0 : storages[s].size;
    for (const Read& read : reads(op)) {
      if (!(read.repeated || first_run[step]) || std::exchange(needed[read.storage], true))
        continue;
      held += storages[read.storage].size;
      shared += read.overwrites ? storages[read.storage].size : 0;
    }
    loads[step] = held - shared;
    held -= ops[op].made + (first_run[step] ? ops[op].arriving : 0);
  }
  return loads;
}

std::vector<i64> StorageGraph::with_views(const std::vector<int>& steps) const {
  if (std::ranges::none_of(ops, &Op::follows)) return {steps.begin(), steps.end() - 1};
  std::vector<i64> schedule, last_run(ops.size(), kNone), written(storages.size(), kNone), stale;
  const auto run = [&](int op) {
    last_run[op] = std::ssize(schedule);
    for (int storage : writes(op)) written[storage] = last_run[op];
    schedule.push_back(op);
  };
  for (int op : steps) {
    for (const Read& read : reads(op)) {
      for (int v = read.view; v != kNone && last_run[v] < written[read.storage];
           v = ops[v].parent_view) {
        stale.push_back(v);
      }
      for (; !stale.empty(); stale.pop_back()) run(stale.back());
    }
    if (op != finish()) run(op);
  }
  return schedule;
}

std::vector<int> StorageGraph::without_views(Column schedule) const {
  std::vector<int> steps;
  int stage = 0;
  for (i64 step = 0; step < schedule.size(); ++step) {
    const i64 op = schedule[step];
    if (op == stage && stage < finish()) {
      steps.push_back(stage++);
    } else if (0 <= op && op < stage && can_repeat(op, stage) && !writes(op).empty()) {
      steps.push_back(op);
    }
  }
  while (stage <= finish()) steps.push_back(stage++);
  return steps;
}

double typical_size(const StorageGraph& graph) {
  double bytes = 1, roots = 1;
  for (const auto& storage : graph.storages) {
    if (storage.producer != kNone) bytes += storage.size, roots += std::sqrt(storage.size);
  }
  return (bytes / roots) * (bytes / roots);
}

Candidate measured(const StorageGraph& graph, std::vector<int> steps) {
  i64 cost = 0, stage = 0;
  for (i64 op : graph.with_views(steps)) {
    if (op == stage) {
      ++stage;
    } else {
      cost += std::min(graph.ops[op].cost, kForever - cost);
    }
  }
  const i64 peak = std::ranges::max(graph.loads(steps));
  return {std::move(steps), peak, cost};
}

}  // namespace planner
