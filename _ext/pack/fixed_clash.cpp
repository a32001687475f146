#include <map>

#include "core/interrupt.hpp"
#include "core/sorting.hpp"
#include "pack/pack.hpp"

namespace planner {

std::vector<i64> find_fixed_clash(const Problem& problem) {
  std::map<i64, i64>
      latest;  // disjoint blocks by their top; dead ones stay until they are in the way
  i64 seen = 0;
  for (i64 block : order_by(problem.start)) {
    poll_interrupt(seen++);
    const i64 bottom = problem.offset[block], top = bottom + problem.size[block];
    if (bottom == kNone || top == bottom || problem.start[block] >= problem.end[block]) continue;
    auto other = latest.upper_bound(bottom);
    while (other != latest.end() && problem.offset[other->second] < top) {
      if (problem.end[other->second] > problem.start[block]) return {other->second, block};
      other = latest.erase(other);
    }
    latest.emplace(top, block);
  }
  return {};
}

}  // namespace planner
