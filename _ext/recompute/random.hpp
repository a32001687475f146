// Random numbers that are the same on every machine.
#pragma once

#include <bit>

#include "core/column.hpp"

namespace planner {

class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  // SplitMix64.
  u64 bits() {
    u64 z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  int below(u64 count) { return (bits() >> 32) * count >> 32; }
  double uniform() { return static_cast<i64>(bits() >> 11) * 0x1p-53; }
  bool chance(double probability) { return uniform() < probability; }

  // Exceeds k with probability 2^-k. It avoids `log`, whose last bit differs between libraries.
  double exponential() { return std::countl_zero(bits()) + uniform(); }

 private:
  u64 state_;
};

}  // namespace planner
