// Puts a storage on the host between two of its uses.
#pragma once

#include "joint/link.hpp"
#include "recompute/anneal.hpp"

namespace planner {

class Offloader {
 public:
  Offloader(const StorageGraph& graph, Timeline& timeline, Link& link, i64 budget)
      : graph_(graph), timeline_(timeline), link_(link), budget_(budget) {}

  // Offloads it after this one of its events, on trial. Unless it `may_stall`, the transfers get
  // the time that they need. Returns false, having edited nothing, if that would free nothing
  // where memory is short.
  bool offload(int storage, int event, bool may_stall);

  // These two commit what they do. `fill` offloads whatever is held where the budget is exceeded,
  // earliest first, while that stalls nothing and costs less than `price` a byte. `prune` removes
  // the transfers that the budget does not need. Both stop at the settings' deadline.
  void fill(double price, const Annealing& settings);
  void prune(const Annealing& settings);

  int run_at(double clock) const;  // the first that starts no earlier

 private:
  bool exceeds_between(int after, int before, i64 bytes) const;  // at the peak of some window
  bool settle(double most_cost, i64 most_bytes);

  const StorageGraph& graph_;
  Timeline& timeline_;
  Link& link_;
  i64 budget_;
};

}  // namespace planner
