#include "pack/search.hpp"

#include <algorithm>

namespace planner::packing {

Search::Verdict Search::run(const Attempt& attempt, i64 limit) {
  constexpr i64 kLoosenings = 10;
  const i64 stride = (attempt.loosest - attempt.capacity) / kLoosenings + 1;
  i64 capacity = attempt.capacity, patience = 2 * attempt.conflicts;
  path_.clear();
  if (!outline_.restart(capacity)) return Verdict::kImpossible;
  chooser_.restart();

  while (const std::optional<Move> move = chooser_.choose()) {
    if (meter_.past(limit)) return Verdict::kUnknown;
    const auto& [valley, box, forced] = *move;
    path_.push_back({*move, outline_.mark(), valley.with_walls()});
    bool holds = box == kNone ? outline_.raise(valley) : outline_.place(valley, box);
    for (; !holds && patience > 0; --patience) {
      chooser_.blame(outline_.conflict().column);
      const Step* step = jump_back();
      if (!step) return capacity == attempt.capacity ? Verdict::kImpossible : Verdict::kUnknown;
      holds = outline_.refuse(step->move.valley, step->move.box);
    }
    if (holds) continue;

    if (capacity == attempt.loosest) return Verdict::kUnknown;
    capacity = std::min(capacity + stride, attempt.loosest);
    patience = attempt.conflicts;
    outline_.undo(path_.back().before);
    outline_.loosen(capacity);
    path_.pop_back();
  }
  return Verdict::kPacked;
}

// Undoes steps up to the latest that had a part in the conflict and has another move to try.
Search::Step* Search::jump_back() {
  Span cause = outline_.conflict().cause;
  for (; !path_.empty(); path_.pop_back()) {
    Step& step = path_.back();
    const i32 box = step.move.box;
    if (!cause.meets(box == kNone ? step.move.valley.span : span_of(instance_.boxes[box])))
      continue;
    cause.include(step.cause);
    if (step.move.forced) continue;
    outline_.undo(step.before);
    step.move.forced = true;
    step.cause = cause;
    return &step;
  }
  return nullptr;
}

}  // namespace planner::packing
