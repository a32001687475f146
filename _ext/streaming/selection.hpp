// Which gaps a storage spends off the device.
#pragma once

#include <vector>

#include "recompute/random.hpp"
#include "streaming/usage.hpp"

namespace planner {

using Away = std::vector<char>;  // for each gap

// What a byte on the link is thought to cost: a send by the first step at which it can be issued,
// and a fetch by the step that needs it.
struct LinkPrices {
  std::vector<double> send, fetch;
};

class Selection {
 public:
  Selection(const Usage& usage, i64 budget, i64 host_budget);

  // Starts with everything away, and keeps on the device whatever fits, beginning with what saves
  // the most copying for its room. It leaves `slack` bytes free for the copies in flight.
  // With `random`, the few storages that are large enough to shut out many others change places.
  Away choose(i64 slack, const LinkPrices& prices, Random* random) const;

  i64 limit() const { return limit_; }  // the budget, or the least that can be reached
  double typical_size() const { return typical_size_; }

 private:
  // To hold one gap, or all those of a source, which then does not live on the host.
  struct Choice {
    int first, last;
    double worth;
  };

  void admit(i64 host_budget);
  double room(const Gap& gap) const { return scarcity_[gap.right] - scarcity_[gap.left + 1]; }
  std::vector<Choice> choices(const LinkPrices& prices, Random* random) const;

  const Usage& usage_;
  std::vector<double> scarcity_;  // of memory, summed over the steps before each
  Away admitted_;
  std::vector<i64> least_loads_;
  i64 limit_ = 0;
  double excess_;  // over the budget, at the peak
  double typical_size_ = 0;
};

std::vector<i64> loads_without(const Usage& usage, const Away& away);

}  // namespace planner
