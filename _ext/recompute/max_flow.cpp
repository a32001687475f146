#include "recompute/max_flow.hpp"

#include <algorithm>

#include "core/interrupt.hpp"

namespace planner {

void FlowNetwork::connect(int from, int to, i64 capacity) {
  edges_.push_back({to, first_[from], capacity});
  first_[from] = edges_.size() - 1;
  edges_.push_back({from, first_[to], 0});
  first_[to] = edges_.size() - 1;
}

i64 FlowNetwork::saturate(i64& work) {
  i64 flow = 0;
  for (find_levels(); reached(kSink) && work > 0; find_levels()) {
    poll_interrupt();
    work -= std::ssize(edges_);
    flow += send_blocking_flow(work);
  }
  return flow;
}

void FlowNetwork::find_levels() {
  level_.assign(first_.size(), kNone);
  level_[kSource] = 0;
  std::vector<int> queue = {kSource};
  for (std::size_t head = 0; head < queue.size(); ++head) {
    const int node = queue[head];
    if (node == kSink) continue;
    for (int e = first_[node]; e != kNone; e = edges_[e].next) {
      if (!edges_[e].room || reached(edges_[e].to)) continue;
      level_[edges_[e].to] = level_[node] + 1;
      queue.push_back(edges_[e].to);
    }
  }
}

// Paths may reach the sink from any level, which saves most of the phases on a deep graph.
i64 FlowNetwork::send_blocking_flow(i64& work) {
  std::vector<int> untried = first_, path;
  i64 flow = 0;
  while (work > 0) {
    const int node = path.empty() ? kSource : edges_[path.back()].to;
    if (node == kSink) {
      i64 amount = kUnlimited;
      for (int e : path) amount = std::min(amount, edges_[e].room);
      for (int e : path) edges_[e].room -= amount, edges_[e ^ 1].room += amount;
      flow += amount;
      work -= std::ssize(path);
      path.erase(std::ranges::find(path, 0, [&](int e) { return edges_[e].room; }), path.end());
      continue;
    }
    const auto leads_on = [&](const Edge& edge) {
      return edge.room && (edge.to == kSink || level_[edge.to] == level_[node] + 1);
    };
    int& e = untried[node];
    while (e != kNone && !leads_on(edges_[e])) e = edges_[e].next;
    if (e != kNone) {
      path.push_back(e);
    } else if (path.empty()) {
      break;
    } else {
      untried[edges_[path.back() ^ 1].to] = edges_[path.back()].next;
      path.pop_back();
    }
  }
  return flow;
}

}  // namespace planner
