// The budget as a price on memory. Each window of the timeline has its own, which rises while the
// window is over budget and falls while it is not, so prices gather where memory is scarce.
#pragma once

#include <algorithm>
#include <vector>

#include "recompute/timeline.hpp"

namespace planner {

class Pressure {
 public:
  // `price` is a first guess in nanoseconds per byte, and `grain` a typical storage's size.
  Pressure(Timeline& timeline, i64 budget, double price, double grain, std::vector<double> weights);
  const std::vector<double>& weights() const { return weights_; }

  // The price sets in gradually over this many bytes on either side of the budget.
  void soften(double bytes) { softness_ = std::max(bytes, 0.5); }
  void adapt(double rise, double fall);

  // Measures the timeline's trial. If that is committed, call `commit` next.
  double penalty_change();
  void commit();
  double mean_weight() const;

  // Per byte, about what it saves to free memory between two runs, and costs to hold more.
  double relief(int after, int before) const { return between(relief_, after, before); }
  double strain(int after, int before) const { return between(strain_, after, before); }

 private:
  void refresh();
  double overflow(int window, i64 entry, i64 peak);
  double excess(double over) const {
    if (over >= softness_) return over;
    return over <= -softness_ ? 0 : (over + softness_) * (over + softness_) / (4 * softness_);
  }

  double between(const std::vector<double>& sums, int after, int before) const {
    const int first = timeline_.window_of(after), last = timeline_.window_of(before);
    const auto& windows = timeline_.windows();
    const double sum = sums[last + !timeline_.precedes(before, windows[last].peak_run)] -
                       sums[first + !timeline_.precedes(after, windows[first].peak_run)];
    return std::max(sum, 0.0);
  }

  Timeline& timeline_;
  i64 budget_;
  double first_price_, grain_, softness_ = 0.5;
  std::vector<double> weights_, overflows_;
  std::vector<std::pair<int, double>> trial_overflows_;
  std::vector<double> relief_, strain_;  // running sums over the windows
};

}  // namespace planner
