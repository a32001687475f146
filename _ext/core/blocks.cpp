#include "core/blocks.hpp"

#include <numeric>

#include "core/large.hpp"

namespace planner {

Blocks join_in_place(const Graph& graph, const Copies& copies, i64 unit) {
  const i64 count = std::ssize(copies.buffer);
  std::vector<i64> successor = large_vector(count, kNone);
  std::vector<bool> continues(count);
  for (i64 copy = 0; copy < count; ++copy) {
    const i64 old = copies.written_over[copy];
    if (old == kNone) continue;
    // Inheriting a fixed offset could collide with another fixed buffer later on.
    if (graph.offset[copies.buffer[old]] != graph.offset[copies.buffer[copy]]) continue;
    successor[old] = copy;
    continues[copy] = true;
  }

  Blocks blocks;
  blocks.block_of_copy = large_vector(count);
  for (auto* column :
       {&blocks.start, &blocks.end, &blocks.size, &blocks.offset, &blocks.alignment}) {
    reserve_large(*column, count);
  }
  for (i64 first = 0; first < count; ++first) {
    if (continues[first]) continue;
    i64 end = 0, alignment = unit;
    for (i64 copy = first; copy != kNone; copy = successor[copy]) {
      blocks.block_of_copy[copy] = std::ssize(blocks.size);
      end = copies.end[copy];
      const i64 own = graph.alignment[copies.buffer[copy]];
      if (own != 1) alignment = std::lcm(alignment, own);
    }
    blocks.start.push_back(copies.start[first]);
    blocks.end.push_back(end);
    blocks.size.push_back(round_up(graph.size[copies.buffer[first]], unit));
    blocks.offset.push_back(graph.offset[copies.buffer[first]]);
    blocks.alignment.push_back(alignment == unit ? 1 : alignment);
  }
  return blocks;
}

}  // namespace planner
