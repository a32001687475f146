// The bytes held at each step, with changes and questions over a range in logarithmic time.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "core/column.hpp"

namespace planner {

// Ranges are half-open, and not empty. Loads are not negative.
class LoadTree {
 public:
  explicit LoadTree(const std::vector<i64>& loads)
      : leaves_(std::bit_ceil(loads.size())), most_(2 * leaves_), added_(2 * leaves_) {
    std::ranges::copy(loads, most_.begin() + leaves_);
    for (int node = leaves_; --node;) pull(node);
  }

  void add(int first, int last, i64 bytes) {
    const auto raise = [&](int node) { most_[node] += bytes, added_[node] += bytes; };
    int low = first + leaves_, high = last - 1 + leaves_;
    raise(low);
    if (high != low) raise(high);
    for (; low / 2 != high / 2; pull(low /= 2), pull(high /= 2)) {
      if (low % 2 == 0) raise(low + 1);
      if (high % 2 == 1) raise(high - 1);
    }
    while (low /= 2) pull(low);
  }

  i64 most(int first, int last) const {
    int low = first + leaves_, high = last - 1 + leaves_;
    i64 left = most_[low], right = most_[high];
    for (; low / 2 != high / 2; left += added_[low /= 2], right += added_[high /= 2]) {
      if (low % 2 == 0) left = std::max(left, most_[low + 1]);
      if (high % 2 == 1) right = std::max(right, most_[high - 1]);
    }
    left = std::max(left, right);
    while (low /= 2) left += added_[low];
    return left;
  }

  i64 at(int step) const { return most(step, step + 1); }

 private:
  void pull(int node) {
    most_[node] = std::max(most_[2 * node], most_[2 * node + 1]) + added_[node];
  }

  int leaves_;
  std::vector<i64> most_;   // under a node, without what its ancestors add
  std::vector<i64> added_;  // to everything under a node
};

}  // namespace planner
