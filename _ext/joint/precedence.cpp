#include "joint/precedence.hpp"

#include <algorithm>

namespace planner {

Precedence::Precedence(const Graph& graph, const StorageGraph& model)
    : before_(graph.ops() + 1), after_(graph.ops() + 1), closed_by_(graph.ops() + 1) {
  add_dataflow(graph);
  add_updates(graph);
  add_source_lifetimes(graph);
  add_repeat_limits(graph, model);
  for (int op = 0; op < graph.ops(); ++op) {
    auto& earlier = before_[op];
    std::ranges::sort(earlier);
    earlier.erase(std::unique(earlier.begin(), earlier.end()), earlier.end());
    for (int other : earlier) after_[other].push_back(op);
  }
}

void Precedence::require(i64 earlier, i64 later) {
  if (earlier != kNone && earlier < later) before_[later].push_back(earlier);
}

void Precedence::add_dataflow(const Graph& graph) {
  i64 last_in_sequence = kNone;
  for (i64 op = 0; op < graph.ops(); ++op) {
    for (const Lists& operands : {graph.inputs, graph.outputs}) {
      for (i64 b : operands[op]) {
        require(graph.producer[b], op);
        require(graph.producer[graph.storage[b]], op);
      }
    }
    if (graph.keeps_sequence(op)) require(std::exchange(last_in_sequence, op), op);
  }
}

// Nothing crosses an update of what it reads.
void Precedence::add_updates(const Graph& graph) {
  std::vector<i64> last_update(graph.buffers(), kNone), next_update(graph.buffers(), graph.ops());
  for (i64 op = 0; op < graph.ops(); ++op) {
    for (i64 b : graph.inputs[op]) require(last_update[graph.storage[b]], op);
    for (i64 b : graph.updates[op]) last_update[graph.storage[b]] = op;
  }
  for (i64 op = graph.ops(); op--;) {
    for (i64 b : graph.inputs[op]) require(op, next_update[graph.storage[b]]);
    for (i64 b : graph.updates[op]) next_update[graph.storage[b]] = op;
  }
}

// A source is held from the first run of any operator at or after its start. The timeline charges
// it to the operator at its start, so that one stays the first of them; and so for its end.
void Precedence::add_source_lifetimes(const Graph& graph) {
  std::vector<bool> opens(graph.ops() + 1), closes(graph.ops() + 1);
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (!graph.is_source(b) || graph.external[b]) continue;
    opens[graph.source_start(b)] = true;
    if (graph.source_end(b) < graph.ops()) closes[graph.source_end(b) - 1] = true;
  }
  // Sources that start at 0 are there before any run.
  for (i64 op = 1, opener = kNone; op < graph.ops(); ++op) {
    require(opener, op);
    if (opens[op]) opener = op;
  }
  for (i64 op = graph.ops(), closer = graph.ops(); op--;) {
    require(op, closer);
    if (closes[op]) closer = op;
  }
}

// Several operators may each end the repeats of one. The model knows only the earliest of them,
// which therefore stays the earliest.
void Precedence::add_repeat_limits(const Graph& graph, const StorageGraph& model) {
  const auto limit_of = [&](i64 op) -> i64 {
    const bool repeats = op != kNone && model.can_repeat(op, op + 1) && !model.writes(op).empty();
    return repeats ? model.ops[op].last_stage : kNone;
  };
  std::vector<i64> next_update(graph.buffers(), graph.ops());
  for (i64 op = graph.ops(); op--;) {
    if (limit_of(op) != kNone) closed_by_[limit_of(op)].push_back(op);
    for (i64 b : graph.inputs[op]) {
      if (!skipped_by_repeat(graph, op, b)) require(limit_of(op), next_update[graph.storage[b]]);
    }
    for (i64 b : graph.updates[op]) next_update[graph.storage[b]] = op;
    for (i64 b : graph.outputs[op]) {
      if (!model.ops[op].follows) require(limit_of(graph.producer[graph.storage[b]]), op);
    }
  }
}

}  // namespace planner
