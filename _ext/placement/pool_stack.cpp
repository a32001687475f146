#include "placement/pool_stack.hpp"

#include <algorithm>
#include <functional>
#include <queue>
#include <unordered_map>
#include <utility>

#include "core/interrupt.hpp"
#include "core/sorting.hpp"

namespace planner {
namespace {

// The levels of the stack whose entries have one size.
class Levels {
 public:
  void occupy(i64 level, i64 end) { live_.push({end, level}); }

  // Removes and returns the highest level that has ended by `now`, or returns kNone.
  i64 take_highest_ended(i64 now) {
    for (; !live_.empty() && live_.top().first <= now; live_.pop()) ended_.push(live_.top().second);
    if (ended_.empty()) return kNone;
    const i64 level = ended_.top();
    ended_.pop();
    return level;
  }

 private:
  using Ending = std::pair<i64, i64>;  // end, then level
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live_;
  std::priority_queue<i64> ended_;
};

struct Entry {
  i64 offset, top, end;
  Levels* peers;
};

// Starts mostly come sorted and seldom tie, so this is much less work than sorting on both keys.
std::vector<i64> by_start_then_end(const Problem& problem) {
  std::vector<i64> order = order_by(problem.start);
  const auto end_then_row = [&](i64 block) { return std::pair(problem.end[block], block); };
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    while (last != order.end() && problem.start[*last] == problem.start[*first]) ++last;
    if (last - first > 1) std::ranges::sort(first, last, {}, end_then_row);
  }
  return order;
}

}  // namespace

std::vector<i64> place_pool_stack(const Problem& problem) {
  std::unordered_map<i64, Levels> levels_of_size;
  std::vector<Entry> stack;
  std::vector<i64> offsets(problem.blocks());
  i64 seen = 0;
  for (i64 block : by_start_then_end(problem)) {
    poll_interrupt(seen++);
    const i64 now = problem.start[block], end = problem.end[block], size = problem.size[block];
    for (; !stack.empty() && stack.back().end <= now; stack.pop_back()) {
      stack.back().peers->take_highest_ended(now);  // the top entry is the highest of its size
    }
    Levels& peers = levels_of_size[size];
    i64 level = peers.take_highest_ended(now);
    if (level == kNone) {
      level = std::ssize(stack);
      const i64 top = stack.empty() ? 0 : stack.back().top;
      stack.push_back({top, top + size, end, &peers});
    }
    stack[level].end = end;
    peers.occupy(level, end);
    offsets[block] = stack[level].offset;
  }
  return offsets;
}

}  // namespace planner
