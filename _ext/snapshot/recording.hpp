// From one device's entries and final state to lifetimes and the state at the start.
#pragma once

#include <span>
#include <vector>

#include "snapshot/contents.hpp"

namespace planner {

// Entry n of the device's list happens at time n + 1; time 0 is before the recording.
struct Recording {
  // One row for each block, in order of allocation.
  std::vector<i64> size, start, end, stream, pool, address, block_size, stack, free_requested;

  // Nine int64 values, in the order of planner.core.history.Events.
  struct Event {
    i64 time, action, address, size, stream, pool, stack, device_free, forced;
  };
  std::vector<Event> events;
  std::vector<Segment> initial_segments;
  i64 finish = 1;

  // How the entries contradict the final state.
  i64 unfreed_blocks = 0, unfreed_bytes = 0;  // the entries leave them live in free memory
  i64 other_contradictions = 0;
};

// The segments that are held after these events.
std::vector<Segment> segments_after(std::span<const Segment> initial,
                                    std::span<const Recording::Event> events);

// Without `use_entries`, the final state alone, as a recording in which nothing happens.
Recording rebuild(const DeviceContents& device, bool use_entries);

}  // namespace planner
