#include "pack/ranking.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/sorting.hpp"

namespace planner::packing {
namespace {

template <class Key>
Order highest_first(const Puzzle& puzzle, Key key) {
  std::vector<i64> keys(puzzle.count());
  std::ranges::transform(puzzle.boxes, keys.begin(), [&](const Box& box) { return -key(box); });
  const std::vector<i64> order = order_by(keys);
  return Order(order.begin(), order.end());
}

// An area can overflow an integer. The bits of a positive float rise with its value.
i64 area_key(const Box& box) {
  return std::bit_cast<i32>(static_cast<float>(box.size) * static_cast<float>(box.end - box.start));
}

}  // namespace

Order rank(const Puzzle& puzzle, Ranking ranking) {
  switch (ranking) {
    case Ranking::kArea:
      return highest_first(puzzle, area_key);
    case Ranking::kEarliest:
      return highest_first(puzzle, [](const Box& box) { return i64{-box.start}; });
    case Ranking::kLongest:
      return highest_first(puzzle, [](const Box& box) { return i64{box.end - box.start}; });
    case Ranking::kLargest:
      break;
  }
  return highest_first(puzzle, [](const Box& box) { return box.size; });
}

Order rank_by_weighted_length(const Puzzle& puzzle, const std::vector<i64>& weights) {
  std::vector<i64> before(weights.size() + 1);
  std::partial_sum(weights.begin(), weights.end(), before.begin() + 1);
  return highest_first(puzzle, [&](const Box& box) { return before[box.end] - before[box.start]; });
}

}  // namespace planner::packing
