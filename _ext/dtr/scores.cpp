#include "dtr/scores.hpp"

#include <algorithm>

namespace planner::dtr {

Storages::Storages(const Graph& graph, i64 unit)
    : size(graph.buffers()),
      readers(graph.buffers()),
      inputs(graph.ops()),
      outputs(graph.ops()),
      deadline(graph.ops()) {
  for (i64 b = 0; b < graph.buffers(); ++b) size[b] = round_up(graph.size[b], unit);
  for (i64 op = 0; op < graph.ops(); ++op) {
    for (i64 input : graph.inputs[op]) {
      std::vector<i64>& ops = readers[graph.storage[input]];
      if (!ops.empty() && ops.back() == op) continue;
      ops.push_back(op);
      inputs[op].push_back(graph.storage[input]);
    }
    for (i64 output : graph.outputs[op]) {
      if (!graph.is_view(output)) outputs[op].push_back(output);
    }
  }

  std::vector<i64> next_update(graph.buffers(), graph.ops());
  for (i64 op = graph.ops() - 1; op >= 0; --op) {
    for (i64 updated : graph.updates[op]) next_update[graph.storage[updated]] = op;
    deadline[op] = graph.repeatable(op) ? graph.ops() : kNone;
    for (i64 input : graph.inputs[op]) {
      if (graph.changes(op, input)) continue;
      deadline[op] = std::min(deadline[op], next_update[graph.storage[input]]);
    }
  }
}

Scores::Scores(const Graph& graph, const Storages& storages, Weights weights)
    : graph_(graph),
      storages_(storages),
      weights_(weights),
      op_time_(graph.ops()),
      score_(graph.buffers()),
      ancestry_(graph.buffers()),
      paths_(graph.buffers()),
      live_(graph.buffers()),
      ancestry_known_(graph.buffers()),
      paths_known_(graph.buffers()),
      score_known_(graph.buffers()) {
  for (i64 op = 0; op < graph.ops(); ++op) {
    double bytes = 0;
    for (i64 input : storages.inputs[op])
      bytes += graph.is_source(input) ? 0 : storages.size[input];
    for (i64 output : storages.outputs[op]) bytes += storages.size[output];
    op_time_[op] = std::max(weights.time_from_bytes ? bytes : graph.cost[op], 1.0);
  }
}

void Scores::set_live(i64 changed, bool live) {
  live_[changed] = live;
  const auto forget = [&](std::vector<char>& known, i64 storage) {
    if (!known[storage]) return;
    known[storage] = score_known_[storage] = false;
    if (!live_[storage]) pending_.push_back(storage);
  };
  const auto next = [&] {
    const i64 storage = pending_.back();
    pending_.pop_back();
    return storage;
  };
  for (pending_ = {changed}; !pending_.empty();) {
    for (i64 reader : storages_.readers[next()]) {
      for (i64 child : storages_.outputs[reader]) forget(ancestry_known_, child);
    }
  }
  for (pending_ = {changed}; !pending_.empty();) {
    const i64 op = graph_.producer[next()];
    if (op == kNone) continue;
    for (i64 parent : storages_.inputs[op]) forget(paths_known_, parent);
  }
}

// Both walks visit a storage twice: to queue what it lacks, and then to add up.
void Scores::trace_ancestry(i64 wanted) {
  for (pending_ = {wanted}; !pending_.empty();) {
    const i64 storage = pending_.back(), op = graph_.producer[storage];
    if (!ancestry_known_[storage] && op != kNone) {
      Ancestry sum{op_time_[op], double(storages_.size[storage]), storages_.deadline[op]};
      for (i64 parent : storages_.inputs[op]) {
        if (live_[parent]) continue;
        if (!ancestry_known_[parent]) pending_.push_back(parent);
        sum.time += ancestry_[parent].time;
        sum.memory += ancestry_[parent].memory;
        sum.deadline = std::min(sum.deadline, ancestry_[parent].deadline);
      }
      if (pending_.back() != storage) continue;
      ancestry_[storage] = sum;
    }
    ancestry_known_[storage] = true;
    pending_.pop_back();
  }
}

void Scores::count_paths(i64 wanted) {
  for (pending_ = {wanted}; !pending_.empty();) {
    const i64 storage = pending_.back();
    if (!paths_known_[storage]) {
      Huge sum = 1;
      for (i64 reader : storages_.readers[storage]) {
        for (i64 child : storages_.outputs[reader]) {
          if (live_[child]) continue;
          if (!paths_known_[child]) pending_.push_back(child);
          sum += paths_[child];
        }
      }
      if (pending_.back() != storage) continue;
      paths_[storage] = sum;
    }
    paths_known_[storage] = true;
    pending_.pop_back();
  }
}

double Scores::rescore(i64 storage) {
  count_paths(storage);
  const Ancestry& made_from = ancestry(storage);
  score_known_[storage] = true;
  return score_[storage] = weights_.time * (paths_[storage].log() + made_from.time.log()) +
                           weights_.memory * made_from.memory.log() -
                           std::log(double(storages_.size[storage]));
}

}  // namespace planner::dtr
