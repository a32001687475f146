#include "placement/classic.hpp"

#include "core/large.hpp"

namespace planner {

std::vector<i64> place_naive(const Problem& problem) {
  const Column size = problem.size;  // a copy, or each store would make the loop reload it
  std::vector<i64> offsets = large_vector(size.size());
  i64 top = 0;
  for (i64 block = 0; block < size.size(); ++block) {
    offsets[block] = top;
    top += size[block];
  }
  return offsets;
}

}  // namespace planner
