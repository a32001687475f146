#include "verify/transfers.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/interrupt.hpp"

namespace planner {

std::vector<bool> sources_on_host(const Graph& graph, const PlanView& plan) {
  need(plan.version > 2 || plan.on_host.size() == 0, {"on-host-before-version-3"});
  std::vector<bool> on_host(graph.buffers());
  for (i64 i = 0; i < plan.on_host.size(); ++i) {
    const i64 b = plan.on_host[i];
    need(graph.may_live_on_host(b), {"not-for-host", b});
    need(!on_host[b], {"on-host-twice", b});
    on_host[b] = true;
  }
  return on_host;
}

void check_transfer_list(const Graph& graph, const PlanView& plan,
                         const std::vector<bool>& on_host) {
  need(plan.version > 1 || plan.transfers.empty(), {"transfers-in-version-1"});
  std::unordered_map<i64, i64> arrives;  // on the host
  for (const auto& [b, to_device, start, end] : plan.transfers) {
    need(on_host[b] || (!graph.is_view(b) && !graph.is_source(b)), {"not-transferable", b});
    need(0 <= start && start <= end && end <= plan.schedule.size(), {"transfer-outside", b});
    need(to_device || on_host[b] || arrives.emplace(b, end).second, {"sent-twice", b});
  }
  for (const auto& [b, to_device, start, end] : plan.transfers) {
    need(!to_device || on_host[b] || (arrives.contains(b) && arrives[b] <= start),
         {"fetched-unsent", b, start});
  }
}

// Before each step, sends are issued and awaited, and then fetches. Each direction is one queue.
i64 stall_cost(const Graph& graph, const PlanView& plan) {
  if (plan.transfers.empty()) return 0;
  using Time = __int128;
  const auto turn = [](const Transfer& t) { return std::pair(t.start, t.to_device); };
  std::vector<Transfer> queue(plan.transfers.begin(), plan.transfers.end());
  std::ranges::stable_sort(queue, {}, turn);
  auto next = queue.begin();

  const i64 steps = plan.schedule.size(), rate = plan.link_bytes_per_second;
  std::vector<std::array<Time, 2>> due(steps + 1);
  Time clock = 0, stall = 0, link_free[2] = {};
  for (i64 step = 0; step <= steps; ++step) {
    poll_interrupt(step);
    for (i64 way : {0, 1}) {
      for (; next != queue.end() && turn(*next) == std::pair(step, way); ++next) {
        const Time nanoseconds = (Time{graph.size[next->buffer]} * 1'000'000'000 + rate - 1) / rate;
        due[next->end][way] = link_free[way] = std::max(link_free[way], clock) + nanoseconds;
      }
      const Time wait = std::max<Time>(due[step][way] - clock, 0);
      clock += wait;
      stall += wait;
      need(stall <= kForever, {"cost-overflow", kNone, step});
    }
    if (step < steps) clock += graph.cost[plan.schedule[step]];
  }
  return stall;
}

// A computed storage is on the host from the start of its send until its last transfer has ended.
i64 host_bytes(const Graph& graph, const PlanView& plan) {
  i64 held = 0;
  for (i64 i = 0; i < plan.on_host.size(); ++i) held += graph.size[plan.on_host[i]];
  if (plan.transfers.empty()) return held;
  std::vector<i64> change(plan.schedule.size() + 2);
  std::unordered_map<i64, i64> last_end;
  for (const auto& [b, to_device, start, end] : plan.transfers) {
    if (graph.is_source(b)) continue;
    if (!to_device) change[start] += graph.size[b];
    last_end[b] = std::max(last_end[b], end);
  }
  for (auto [b, end] : last_end) change[end + 1] -= graph.size[b];
  i64 most = 0;
  for (i64 bytes : change) most = std::max(most, held += bytes);
  return most;
}

}  // namespace planner
