#include <numeric>
#include <utility>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"
#include "placement/classic.hpp"
#include "placement/search_tree.hpp"

namespace planner {
namespace {

using Group = std::pair<i64, i64>;  // size, then number, so that the oldest of a size comes first
using Groups = SearchTree<Group>;   // each with the end of its newest member

std::optional<Group> nearest_free_group(const Groups& groups, i64 size, i64 start) {
  const auto larger = groups.first_from({size, 0}, start);
  if (larger && larger->key.first == size) return larger->key;
  const auto smaller = groups.last_before({size, 0}, start);
  if (!smaller) return larger ? std::optional(larger->key) : std::nullopt;
  const Group below = groups.first_from({smaller->key.first, 0}, start)->key;
  if (!larger) return below;
  const Group above = larger->key;
  const bool below_wins =
      std::pair(size - below.first, below.second) < std::pair(above.first - size, above.second);
  return below_wins ? below : above;
}

}  // namespace

std::vector<i64> place_sharing(const Problem& problem) {
  Groups groups;
  std::vector<i64> group_size, group_of(problem.blocks());
  i64 seen = 0;
  for (i64 block : order_by(problem.end)) {
    poll_interrupt(seen++);
    const i64 size = problem.size[block], end = problem.end[block];
    const auto found = nearest_free_group(groups, size, problem.start[block]);
    const i64 group = group_of[block] = found ? found->second : std::ssize(group_size);
    if (!found) group_size.push_back(0);
    if (found && found->first >= size) {
      groups.replace(*found, {*found, end});
    } else {
      if (found) groups.erase(*found);
      groups.insert({size, group}, end);
      group_size[group] = size;
    }
  }

  std::vector<i64> base(group_size.size());
  std::exclusive_scan(group_size.begin(), group_size.end(), base.begin(), i64{0});
  std::vector<i64> offsets = large_vector(problem.blocks());
  for (i64 block = 0; block < problem.blocks(); ++block) offsets[block] = base[group_of[block]];
  return offsets;
}

}  // namespace planner
