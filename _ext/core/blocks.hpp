// What a packer places: copies, with each in-place chain joined into one block.
#pragma once

#include <vector>

#include "core/lifetimes.hpp"

namespace planner {

// Blocks to be given offsets so that no two that are live together share a byte.
struct Problem {
  Column start, end;  // half-open, in any integer time
  Column size;        // already rounded, so any sum of sizes is an aligned offset; may be 0
  Column offset;      // fixed, or kNone
  Column alignment;   // 1, or what this block's offset must be a multiple of

  i64 blocks() const { return size.size(); }
};

struct Blocks {
  std::vector<i64> start, end, size, offset, alignment;
  std::vector<i64> block_of_copy;

  Problem problem() const { return {start, end, size, offset, alignment}; }
};

// Blocks come in the order of the copies that begin them.
Blocks join_in_place(const Graph& graph, const Copies& copies, i64 unit);

}  // namespace planner
