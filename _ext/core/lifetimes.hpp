// The step that every strategy shares: from a schedule to the spans that need memory.
#pragma once

#include <vector>

#include "core/graph.hpp"

namespace planner {

// One row for each source, run of an output and fetch, in buffer order. Views and external buffers
// have none, and a source that lives on the host has only those of its fetches.
struct Copies {
  std::vector<i64> buffer, start, end;
  std::vector<i64> written_over;  // the copy whose bytes this one can take in place, or kNone
};

enum class Release { kAfterLastRead, kAsRecorded };

// Every read takes the newest copy that may serve it, which frees the others soonest. A read that
// nothing can serve is left for the verifier to report. kAsRecorded needs the recorded schedule.
Copies find_copies(const Graph& graph, Column schedule, Release release, Transfers transfers = {},
                   Column on_host = {});

// The most bytes that the copies hold at once, with sizes rounded up to `unit`.
i64 peak_bytes(const Graph& graph, const Copies& copies, i64 unit);

// The most bytes live at once among spans [start, end).
i64 peak_load(Column start, Column end, Column size);

}  // namespace planner
