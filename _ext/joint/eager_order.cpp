#include "joint/eager_order.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "joint/precedence.hpp"

namespace planner {
namespace {

bool reads_more_than_it_makes(const Graph& graph, i64 op) {
  i64 read = 0, made = 0;
  for (i64 b : graph.inputs[op]) {
    if (!graph.is_source(graph.storage[b])) read = std::max(read, graph.size[graph.storage[b]]);
  }
  for (i64 b : graph.outputs[op]) {
    if (!graph.is_view(b) && graph.overwrites[b] == kNone) made = std::max(made, graph.size[b]);
  }
  return read > made;
}

}  // namespace

std::vector<i64> eager_order(const Graph& graph, i64 first) {
  std::vector<i64> order(graph.ops());
  std::iota(order.begin(), order.end(), 0);
  if (first >= graph.ops()) return order;
  const Precedence precedence(graph, StorageGraph(graph, 1));
  std::vector<i64> behind = order;  // the operator that stays, and that each comes after
  for (i64 op = first; op < graph.ops(); ++op) {
    behind[op] = precedence.before(op).empty() && precedence.after(op).empty() ? first : 0;
    for (int earlier : precedence.before(op)) behind[op] = std::max(behind[op], behind[earlier]);
  }
  // One that lets no gradient go any sooner waits for the first that needs it, which keeps the
  // work on each parameter together.
  std::vector<i64> leads_to = order;
  const auto place = [&](i64 op) { return std::pair(behind[op], leads_to[op]); };
  for (i64 op = graph.ops(); op-- > first;) {
    if (precedence.after(op).empty()) continue;
    const int next = std::ranges::min(precedence.after(op), {}, place);
    if (behind[op] < behind[next] && reads_more_than_it_makes(graph, op)) continue;
    std::tie(behind[op], leads_to[op]) = place(next);
  }
  std::ranges::stable_sort(order, {}, place);
  return order;
}

}  // namespace planner
