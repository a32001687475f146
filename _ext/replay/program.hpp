// Turns a plan into fills and checks of memory. Shares no logic with the verifier.
#pragma once

#include <functional>
#include <vector>

#include "core/graph.hpp"
#include "words.h"

namespace planner {

// Why a replay stopped. `cause` is a key of the messages in planner/execution/replay/replaying.py.
struct Failure {
  const char* cause = nullptr;
  i64 buffer = kNone;
  i64 step = kNone;
};

using Commands = std::vector<replay::Command>;

// Receives the program a part at a time. No part relies on bytes that an earlier one left, and
// fills that follow one another are of buffers that are live together.
using CommandSink = std::function<void(Commands&)>;

// Both throw a Failure where the plan gives a value no memory at all. Addresses are within the
// arena.
void program_spans(const Graph& graph, const PlanView& plan, bool in_parts,
                   const CommandSink& sink);

// With `real_copies`, each transfer moves bytes, from its start. Without, it is a check of what is
// sent, and a fill at the last moment of what is fetched; this suits compacted addresses, at which
// the two ends of a copy differ in size.
void program_schedule(const Graph& graph, const PlanView& plan, bool real_copies,
                      const CommandSink& sink);

inline replay::Word combine(replay::Word seed, replay::Word value) {
  return replay::mix(replay::mix(seed + 1) ^ value);
}

}  // namespace planner
