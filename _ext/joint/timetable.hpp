// From the steps of a search to what a plan holds.
#pragma once

#include <vector>

#include "joint/link.hpp"

namespace planner {

// A trace, and the machine that it is planned for.
struct Setting {
  Graph graph;
  i64 unit = 1;
  i64 link_bytes_per_second = 0;  // 0 allows no transfers
  i64 host_budget = kForever;
};

struct Timetable {
  std::vector<i64> schedule;
  std::vector<i64> transfers;  // the fields of each Transfer, in the order of issue
  std::vector<i64> on_host;
  i64 peak = kForever, cost = kForever;  // live bytes, and the time of repeats and stalls

  void add(const Transfer& t) {
    transfers.insert(transfers.end(), {t.buffer, t.to_device, t.start, t.end});
  }
  std::pair<i64, i64> rank(i64 budget) const { return {std::max(peak, budget), cost}; }
};

// Each transfer is given the shortest span that stalls nothing more, within the one that the steps
// allow it. Shorter lifetimes are easier to pack.
Timetable timetable_of(const Graph& graph, const StorageGraph& model, const LinkTerms& link,
                       const std::vector<int>& steps);

// With its exact peak and cost, where the searches have only estimates.
Timetable measured(const Setting& setting, Timetable timetable);

}  // namespace planner
