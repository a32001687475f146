// What the searches behind `joint` share.
#pragma once

#include <algorithm>
#include <chrono>

#include "joint/timetable.hpp"
#include "recompute/random.hpp"
#include "recompute/remat.hpp"

namespace planner {

class Search {
 public:
  virtual ~Search() = default;

  // A shorter search that stays near the first one's result, for a budget a little lower.
  virtual Timetable adjust(const RematGoal& goal) = 0;

  i64 work() const { return work_; }  // counted so far

 protected:
  i64 work_ = 0;
};

// As in a goal's time limit, 0 seconds means none.
class Deadline {
 public:
  explicit Deadline(double seconds = 0) : seconds_(seconds) {}

  bool passed() const { return seconds_ && elapsed() >= seconds_; }
  double seconds_left() const { return seconds_ ? std::max(seconds_ - elapsed(), 1e-9) : 0; }

 private:
  using Clock = std::chrono::steady_clock;
  double elapsed() const { return std::chrono::duration<double>(Clock::now() - began_).count(); }

  Clock::time_point began_ = Clock::now();
  double seconds_;
};

}  // namespace planner
