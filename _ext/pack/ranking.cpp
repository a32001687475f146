#include "pack/ranking.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace planner::packing {
namespace {

// The bits of a positive float rise with its value. With the box's number below them they make
// one word, which sorts in place: a million boxes are the packer's peak of memory here.
template <class Merit>
Order highest_first(const Instance& instance, Merit merit) {
  std::vector<u64> words(instance.count());
  for (i32 box = 0; box < instance.count(); ++box) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(merit(instance.boxes[box])));
    words[box] = u64{~bits} << 32 | box;
  }
  std::ranges::sort(words);
  Order order(words.size());
  std::ranges::transform(words, order.begin(), [](u64 word) { return static_cast<i32>(word); });
  return order;
}

}  // namespace

Order rank(const Instance& instance, Ranking ranking) {
  switch (ranking) {
    case Ranking::kArea:
      return highest_first(instance, [](const Box& box) {
        return static_cast<double>(box.size) * (box.end - box.start);
      });
    case Ranking::kEarliest:
      return highest_first(instance, [&](const Box& box) { return instance.columns - box.start; });
    case Ranking::kLongest:
      return highest_first(instance, [](const Box& box) { return box.end - box.start; });
    case Ranking::kLargest:
      break;
  }
  return highest_first(instance, [](const Box& box) { return box.size; });
}

Order rank_by_weighted_length(const Instance& instance, const std::vector<i64>& weights) {
  std::vector<i64> before(weights.size() + 1);
  std::partial_sum(weights.begin(), weights.end(), before.begin() + 1);
  return highest_first(instance,
                       [&](const Box& box) { return before[box.end] - before[box.start]; });
}

}  // namespace planner::packing
