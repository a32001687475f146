#include "recompute/online_holds.hpp"

namespace planner {

Holds find_holds(const Graph& graph, const StorageGraph& model) {
  Holds holds{std::vector<i64>(graph.buffers()), std::vector<i64>(graph.buffers())};
  auto& [frozen_from, freed_at] = holds;
  for (i64 b = 0; b < graph.buffers(); ++b) {
    const i64 s = graph.storage[b], last_use = model.storages[s].last_use;
    const bool lasts = last_use == kNone || graph.keep[b];
    freed_at[s] = std::max(
        {freed_at[s], last_use + 1, lasts ? kForever : std::min(graph.end[b], graph.ops())});
  }

  // An operator can be repeated for as long as its inputs can, unless they are already frozen.
  std::vector<i64> limit(graph.ops());
  for (int op = 0; op < graph.ops(); ++op) {
    limit[op] = model.ops[op].last_stage == model.finish() ? kForever : model.ops[op].last_stage;
    for (const auto& read : model.reads(op)) {
      if (frozen_from[read.storage] > op)
        limit[op] = std::min(limit[op], frozen_from[read.storage]);
    }
    for (int s : model.writes(op)) frozen_from[s] = limit[op];
  }

  std::vector<i64> wanted_until = freed_at;
  for (int op = graph.ops() - 1; op >= 0; --op) {
    i64 until = 0;
    for (int s : model.writes(op)) until = std::max(until, wanted_until[s]);
    if (limit[op] < until) until = limit[op] + 1;
    for (const auto& read : model.reads(op)) {
      if (!read.repeated) continue;
      wanted_until[read.storage] = std::max(wanted_until[read.storage], until);
      if (frozen_from[read.storage] <= op)
        freed_at[read.storage] = std::max(freed_at[read.storage], until);
    }
  }
  return holds;
}

}  // namespace planner
