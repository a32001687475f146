#include "verify/order.hpp"

#include <algorithm>

namespace planner {

void check_order(const Graph& graph, const std::vector<i64>& first_run) {
  // Among the operators recorded so far: the latest step that updates each storage, or touches it.
  std::vector<i64> updated(graph.buffers(), kNone), touched(graph.buffers(), kNone);
  i64 sequence = kNone;
  for (i64 op = 0; op < graph.ops(); ++op) {
    const i64 step = first_run[op];
    if (graph.keeps_sequence(op)) {
      need(sequence < step, {"sequence-broken", kNone, step});
      sequence = step;
    }
    for (i64 b : graph.updates[op]) {
      need(touched[graph.storage[b]] < step, {"crosses-update", b, step});
    }
    for (i64 b : graph.inputs[op]) {
      const i64 storage = graph.storage[b];
      need(updated[storage] < step, {"crosses-update", b, step});
      touched[storage] = std::max(touched[storage], step);
    }
    for (i64 b : graph.updates[op]) updated[graph.storage[b]] = step;
  }
}

}  // namespace planner
