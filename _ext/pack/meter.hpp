// Counts the packer's work, so that where it stops does not depend on the machine.
#pragma once

#include <chrono>

#include "core/interrupt.hpp"

namespace planner::packing {

// One unit of work is meant to take about a nanosecond.
class Meter {
 public:
  explicit Meter(double time_limit = 0) : time_limit_(time_limit) {}

  void spend(i64 work) {
    spent_ += work;
    if (spent_ < next_look_) return;
    next_look_ = spent_ + kWorkBetweenLooks;
    poll_interrupt();
    const std::chrono::duration<double> elapsed = Clock::now() - began_;
    late_ = time_limit_ > 0 && elapsed.count() >= time_limit_;
  }

  i64 spent() const { return spent_; }

  // Whether the work has reached `limit`, or time is up.
  bool past(i64 limit) const { return late_ || spent_ >= limit; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr i64 kWorkBetweenLooks = 200'000;

  const Clock::time_point began_ = Clock::now();
  const double time_limit_;
  i64 spent_ = 0, next_look_ = 0;
  bool late_ = false;
};

}  // namespace planner::packing
