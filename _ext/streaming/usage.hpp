// When a fixed schedule needs each storage, and so when that could be off the device.
#pragma once

#include <span>
#include <vector>

#include "core/graph.hpp"

namespace planner {

// The steps strictly between `left` and `right`, in which nothing uses a storage. The finish counts
// as a step after the last. A source's first gap begins at -1, and its last ends past the finish.
struct Gap {
  int storage, left, right;
  int written;  // the last step, up to `left`, that wrote or updated the storage, or kNone
};

class Usage {
 public:
  // `sources` may live on the host. Each read in the schedule must take the newest copy.
  Usage(const Graph& graph, i64 unit, std::vector<i64> schedule, Column sources);

  int finish() const { return schedule.size(); }
  i64 size(const Gap& gap) const { return round_up(graph.size[gap.storage], unit); }
  bool ends_in_fetch(const Gap& gap) const { return gap.right <= finish(); }

  // The view operators to run again before each step, as (step, operator), where the storages are
  // fetched at the ends of these gaps.
  std::vector<std::pair<int, int>> views_to_remake(std::span<const Gap> away) const;

  const Graph& graph;
  const i64 unit;
  const std::vector<i64> schedule;
  std::vector<i64> loads;  // at each step and at the finish, with nothing off the device
  std::vector<Gap> gaps;   // by storage, and then in order
  std::vector<std::pair<int, int>> storages;  // the range of `gaps` of each that has any

 private:
  void find_loads();
  void find_gaps(Column sources);
  void for_each_read(int step, auto visit) const;
  bool is_made_view(i64 buffer) const {
    return graph.is_view(buffer) && graph.producer[buffer] != kNone;
  }

  std::vector<int> first_run_;
};

}  // namespace planner
