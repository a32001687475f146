// The budget as a price on memory. Each window of the timeline has its own, which rises while the
// window is over budget and falls while it is not, so prices gather where memory is scarce.
#pragma once

#include <algorithm>
#include <vector>

#include "recompute/timeline.hpp"

namespace planner {

class Pressure {
 public:
  // The terms for one round of the search.
  struct Terms {
    double rise = 0, fall = 0;  // how fast prices move, as shares
    double ceiling = 1;         // the highest price, in times the first guess
    double softness = 0;  // the price sets in over this many bytes on either side of the budget
    i64 toll = 0;         // bytes added to every overflow, so that clearing one beats shaving it
  };

  // `guess` is in nanoseconds per byte, and `grain` is a typical storage's size. `prices` may be
  // empty.
  Pressure(Timeline& timeline, i64 budget, double guess, double grain, std::vector<double> prices);

  void adapt(const Terms& terms);

  const std::vector<double>& prices() const { return prices_; }
  double price_of_overflow() const;  // the mean over the windows that are over budget
  double penalty() const { return penalty_; }

  // Measures the timeline's trial. If that is committed, call `commit` next.
  double penalty_change();
  void commit();

  // Per byte, about what it saves to free memory between two runs, and costs to hold more.
  double relief(int after, int before) const { return between(relief_, after, before); }
  double strain(int after, int before) const { return between(strain_, after, before); }

 private:
  void refresh();
  double overflow(int window, i64 entry, i64 peak);

  double charged_bytes(double over) const {
    if (over >= softness_) return over;
    return over <= -softness_ ? 0 : (over + softness_) * (over + softness_) / (4 * softness_);
  }

  // A window's price applies at its peak.
  double between(const std::vector<double>& sums, int after, int before) const {
    const auto up_to = [&](int run) {
      const int window = timeline_.window_of(run);
      return sums[window + !timeline_.precedes(run, timeline_.windows()[window].peak_run)];
    };
    return std::max(up_to(before) - up_to(after), 0.0);
  }

  Timeline& timeline_;
  i64 budget_, toll_ = 0;
  double guess_, grain_, softness_ = 0.5, penalty_ = 0;
  std::vector<double> prices_;
  std::vector<double> overflows_;  // of each window; negative where it has room
  std::vector<std::pair<int, double>> trial_overflows_;
  std::vector<double> relief_, strain_;  // running sums over the windows
};

}  // namespace planner
