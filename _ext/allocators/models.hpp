// Models of PyTorch's caching allocator and of CuPy's memory pool.
#pragma once

#include <vector>

#include "allocators/workload.hpp"

namespace planner {

struct TorchSettings {
  i64 max_split_size = 0, max_non_split_rounding = 0, large_segment_size = 0;
  double garbage_collection_threshold = 0;
  bool expandable_segments = false;
  bool throw_on_oom = false;      // past the memory fraction, a request fails with no retry
  bool ties_by_creation = false;  // among equal free blocks, the oldest segment's comes first
  std::vector<i64> divisions;     // for sizes below 2 MiB, then for each power of two above
};

i64 round_request(i64 size, const TorchSettings& settings);

Outcome simulate_torch(const Workload& workload, const TorchSettings& settings, Limits limits,
                       Detail detail);

// The pool starts empty, whatever the workload's seed.
Outcome simulate_cupy(const Workload& workload, Limits limits, Detail detail);

}  // namespace planner
