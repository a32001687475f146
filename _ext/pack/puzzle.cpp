#include "pack/puzzle.hpp"

#include <algorithm>
#include <numeric>

#include "core/sorting.hpp"

namespace planner::packing {

std::vector<i64> Puzzle::loads() const {
  std::vector<i64> load(columns + 1);
  for (const Box& box : boxes) {
    load[box.start] += box.size;
    load[box.end] -= box.size;
  }
  load.pop_back();
  std::partial_sum(load.begin(), load.end(), load.begin());
  return load;
}

i64 Puzzle::top(const Offsets& offsets) const {
  i64 highest = 0;
  for (i32 box = 0; box < count(); ++box)
    highest = std::max(highest, offsets[box] + boxes[box].size);
  return highest;
}

Puzzle compress(const Problem& problem, std::vector<i32>& blocks) {
  blocks.clear();
  std::vector<i64> ends;
  for (i64 block : order_by(problem.start)) {
    if (problem.size[block] == 0 || problem.start[block] >= problem.end[block]) continue;
    blocks.push_back(static_cast<i32>(block));
    ends.push_back(problem.end[block]);
  }
  Puzzle puzzle;
  puzzle.boxes.resize(blocks.size());
  i32 born = 0;
  for (i64 dying : order_by(ends)) {
    const i32 first = born;
    for (; born < puzzle.count() && problem.start[blocks[born]] < ends[dying]; ++born) {
      puzzle.boxes[born] = {puzzle.columns, 0, problem.size[blocks[born]]};
    }
    puzzle.columns += born > first;
    puzzle.boxes[dying].end = puzzle.columns;
  }
  return puzzle;
}

}  // namespace planner::packing
