#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"
#include "placement/classic.hpp"
#include "placement/search_tree.hpp"

namespace planner {
namespace {

// The gaps between live blocks, by address. The one above the highest block has no end.
class FreeList {
 public:
  FreeList() { gaps_.insert(0, -kForever); }

  i64 take_lowest(i64 size) {
    const auto [address, minus_length] = *gaps_.first_from(0, -size);
    if (minus_length + size == 0) {
      gaps_.erase(address);
    } else {
      gaps_.replace(address, {address + size, minus_length + size});
    }
    return address;
  }

  void give_back(i64 address, i64 size) {
    const auto below = gaps_.last_before(address, 0);
    const auto above = *gaps_.first_from(address, 0);
    const bool joins_below = below && below->key - below->value == address;
    const bool joins_above = above.key == address + size;
    const i64 minus_length = (joins_above ? above.value : 0) - size;
    if (joins_below) {
      if (joins_above) gaps_.erase(above.key);
      gaps_.replace(below->key, {below->key, below->value + minus_length});
    } else if (joins_above) {
      gaps_.replace(above.key, {address, minus_length});
    } else {
      gaps_.insert(address, minus_length);
    }
  }

 private:
  SearchTree<i64> gaps_;  // lengths are negated, because the tree looks for low values
};

}  // namespace

std::vector<i64> place_first_fit(const Problem& problem) {
  std::vector<i64> offsets = large_vector(problem.blocks());
  FreeList free_list;
  const std::vector<i64> deaths = order_by(problem.end);
  auto death = deaths.begin();
  i64 seen = 0;
  for (i64 block : order_by(problem.start, problem.end)) {
    poll_interrupt(seen++);
    for (; problem.end[*death] <= problem.start[block]; ++death) {
      if (problem.size[*death] > 0) free_list.give_back(offsets[*death], problem.size[*death]);
    }
    if (problem.size[block] > 0) offsets[block] = free_list.take_lowest(problem.size[block]);
  }
  return offsets;
}

}  // namespace planner
