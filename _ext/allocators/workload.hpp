// What a program asks of a run-time allocator, and what the allocator makes of it.
#pragma once

#include <vector>

#include "core/column.hpp"
#include "snapshot/recording.hpp"

namespace planner {

// Blocks never move between caches. There is one for each pair of a stream and a pool.
struct CacheNames {
  Column stream, pool;
};

struct Requests {
  Column size, start, end, cache;  // `end` is kForever for a block that is never freed
  // What the driver answered if this request reached it in the recording, or 0. The size is
  // kNone for a mapping.
  Column driver_address, driver_size;
  Column free_requested;  // before `end`, if another stream went on using the block
  Column retried;         // it has missed already, and the releases for its retry are commands
};

// Whatever else happens to the allocator. A command comes before the requests of its time.
struct Commands {
  enum Kind { kEmptyPool, kReleaseSegment, kTryRequest };
  Column time, kind, cache, size, address;
};

// The state in which a recording found the allocator. Both tables are in order of address.
struct Seed {
  Column segment_address, segment_size, segment_cache, segment_small, segment_expandable;
  Column segment_order;  // of creation
  Column block_request, block_address, block_size;
};

// The requests in the order in which an allocator sees them: r for a birth and ~r for a death.
std::vector<i64> order_requests(const Requests& requests);

struct Workload {
  CacheNames caches;
  Requests requests;
  Column order;
  Commands commands;
  Seed seed;
};

struct Limits {
  i64 capacity = kForever;  // the driver refuses to go beyond it
  i64 allowed = kForever;   // PyTorch's own memory fraction
};

// How much of a run the caller wants.
enum class Detail { kUntilFailure, kTotals, kEverything };

struct Outcome {
  i64 peak_reserved = 0;
  i64 failure_time = kUnset, failure_size = 0;  // of the first request that did not fit
  i64 retries = 0;
  i64 most_admitted = 0;         // a limit must fall below this before the run goes differently
  i64 least_refused = kForever;  // or rise to this

  // Only with Detail::kEverything.
  std::vector<i64> address, block_size;
  std::vector<Recording::Event> events;
};

}  // namespace planner
