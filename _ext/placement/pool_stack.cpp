#include "placement/pool_stack.hpp"

#include <queue>

#include "core/interrupt.hpp"
#include "core/sorting.hpp"

namespace planner {
namespace {

struct Entry {
  i64 offset, size, size_class;
  bool ended = false;
};

// Numbers the distinct sizes from 0; returns how many there are.
i64 classify(Column size, std::vector<i64>& class_of) {
  i64 classes = 0, previous = kNone;
  for (i64 block : order_by(size)) {
    classes += size[block] != previous;
    previous = size[block];
    class_of[block] = classes - 1;
  }
  return classes;
}

}  // namespace

std::vector<i64> place_pool_stack(const Problem& problem) {
  const i64 count = problem.blocks();
  std::vector<i64> class_of(count), level_of(count), offsets(count);
  std::vector<std::priority_queue<i64>> ended_levels(classify(problem.size, class_of));
  std::vector<Entry> stack;

  const std::vector<i64> deaths = order_by(problem.end);
  auto death = deaths.begin();
  i64 seen = 0;
  for (i64 block : order_by(problem.start, problem.end)) {
    poll_interrupt(seen++);
    for (; problem.end[*death] <= problem.start[block]; ++death) {  // this block's own end stops it
      Entry& entry = stack[level_of[*death]];
      entry.ended = true;
      ended_levels[entry.size_class].push(level_of[*death]);
    }
    for (; !stack.empty() && stack.back().ended; stack.pop_back()) {
      ended_levels[stack.back().size_class].pop();  // the top entry is the highest of its size
    }

    auto& reusable = ended_levels[class_of[block]];
    if (reusable.empty()) {
      level_of[block] = std::ssize(stack);
      const i64 top = stack.empty() ? 0 : stack.back().offset + stack.back().size;
      stack.push_back({top, problem.size[block], class_of[block]});
    } else {
      level_of[block] = reusable.top();
      reusable.pop();
      stack[level_of[block]].ended = false;
    }
    offsets[block] = stack[level_of[block]].offset;
  }
  return offsets;
}

}  // namespace planner
