#include "placement/classic.hpp"

#include "core/large.hpp"

namespace planner {

std::vector<i64> place_naive(const Problem& problem) {
  std::vector<i64> offsets = large_vector(problem.blocks());
  i64 top = 0;
  for (i64 block = 0; block < problem.blocks(); ++block) {
    offsets[block] = top;
    top += problem.size[block];
  }
  return offsets;
}

}  // namespace planner
