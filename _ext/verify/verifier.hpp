// Checks a plan against its trace. Shares no logic with the strategies or with replay.
#pragma once

#include "core/graph.hpp"

namespace planner {

// The first broken rule. `rule` is a key of the messages in planner/core/verify.py.
struct Fault {
  const char* rule = nullptr;
  i64 buffer = kNone;
  i64 step = kNone;
  i64 other = kNone;  // a second buffer
};

struct Verdict {
  Fault fault;
  i64 live_bytes = 0;
  i64 recompute_cost = 0;
  i64 recomputed_ops = 0;
  i64 stall_cost = 0;
  i64 host_bytes = 0;
};

inline void need(bool holds, const Fault& fault) {
  if (!holds) throw fault;
}

Verdict verify(const Graph& graph, const PlanView& plan);

}  // namespace planner
