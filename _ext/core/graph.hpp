// A validated trace, borrowed from Python. docs/formats.md gives each field's meaning.
#pragma once

#include <algorithm>

#include "core/column.hpp"

namespace planner {

struct Graph {
  // One row per buffer.
  Column size;        // unrounded; 0 for a view
  Column start, end;  // as the trace gives them, or kUnset
  Column storage;     // the buffer that owns the bytes: itself, unless it is a view
  Column producer;    // the operator that outputs it, or kNone
  Column overwrites;  // an input of its operator (perhaps a view), or kNone
  Column offset;      // fixed, or kNone
  Column alignment;
  Column external, keep;

  // One row per operator; none in a trace of lifetimes alone.
  Lists inputs, outputs, updates;  // each list of updates is sorted
  Column cost;
  Column recomputable, repeat_skips_updates, random;

  i64 buffers() const { return size.size(); }
  i64 ops() const { return cost.size(); }
  bool is_view(i64 buffer) const { return storage[buffer] != buffer; }
  bool is_source(i64 buffer) const { return !is_view(buffer) && producer[buffer] == kNone; }
  bool is_placed(i64 buffer) const { return !is_view(buffer) && !external[buffer]; }

  // The operators [first, last) over which a source must be held.
  i64 source_start(i64 buffer) const { return start[buffer] == kUnset ? 0 : start[buffer]; }
  i64 source_end(i64 buffer) const { return end[buffer] == kUnset ? ops() : end[buffer]; }

  bool may_live_on_host(i64 buffer) const {
    return is_source(buffer) && !external[buffer] && offset[buffer] == kNone &&
           source_start(buffer) == 0 && source_end(buffer) >= ops() && ops() > 0;
  }

  // Whether the operator itself allows a second run. An update to one of its inputs may still
  // forbid one from that update on.
  bool repeatable(i64 op) const {
    return recomputable[op] && (updates[op].empty() || repeat_skips_updates[op]);
  }

  bool changes(i64 op, i64 input) const { return std::ranges::binary_search(updates[op], input); }

  // Such operators first run in their recorded order among themselves.
  bool keeps_sequence(i64 op) const { return random[op] || !recomputable[op]; }
};

// A copy over the link, issued before step `start` and awaited before step `end`.
struct Transfer {
  i64 buffer, to_device, start, end;
};
using Transfers = std::span<const Transfer>;

inline Transfers as_transfers(const i64* fields, i64 count) {
  return {reinterpret_cast<const Transfer*>(fields), count * sizeof(i64) / sizeof(Transfer)};
}

// A plan's placements, one row each, with its schedule.
struct PlanView {
  Column schedule;
  Column buffer, start, end, offset;
  i64 peak_bytes = 0;
  i64 alignment = 1;
  i64 version = 1;
  Transfers transfers;
  i64 link_bytes_per_second = 0;
  Column on_host;  // sources that start and finish there
};

}  // namespace planner
