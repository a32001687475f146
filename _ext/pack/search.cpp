#include "pack/search.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace planner::packing {

Search::Search(const Puzzle& puzzle, Meter& meter, u64 seed)
    : puzzle_(puzzle),
      meter_(meter),
      outline_(puzzle, meter),
      random_(seed),
      blame_(puzzle.columns),
      preference_(puzzle.count()),
      ways_(puzzle.columns + 1) {}

Search::Verdict Search::run(i64 capacity, i64 conflicts, i64 limit) {
  capacity_ = capacity;
  path_.clear();
  if (!outline_.restart(capacity)) return Verdict::kImpossible;
  draw_preferences();
  for (double& blame : blame_) blame /= 2;

  while (const std::optional<Move> move = choose_move()) {
    if (meter_.past(limit)) return Verdict::kUnknown;
    const auto& [valley, box, forced] = *move;
    path_.push_back({*move, outline_.mark(), valley.with_walls()});
    bool holds = box == kNone ? outline_.raise(valley) : outline_.place(valley, box);
    while (!holds) {
      blame_[outline_.conflict().column] += 1;
      const Step* step = jump_back();
      if (!step) return Verdict::kImpossible;
      if (--conflicts < 0) return Verdict::kUnknown;
      holds = outline_.refuse(step->move.valley, step->move.box);
    }
  }
  return Verdict::kFits;
}

// Undoes steps up to the latest that had a part in the conflict and has another move to try.
Search::Step* Search::jump_back() {
  Span cause = outline_.conflict().cause;
  for (; !path_.empty(); path_.pop_back()) {
    Step& step = path_.back();
    const i32 box = step.move.box;
    if (!cause.meets(box == kNone ? step.move.valley.span : span_of(puzzle_.boxes[box]))) continue;
    cause.include(step.cause);
    if (step.move.forced) continue;
    outline_.undo(step.before);
    step.move.forced = true;
    step.cause = cause;
    return &step;
  }
  return nullptr;
}

// No one preference suits every puzzle, so each run draws its own. Only exactly rounded
// operations are used, which give the same result on every machine.
void Search::draw_preferences() {
  const auto uniform = [this] { return static_cast<double>(random_() >> 11) * 0x1p-53; };
  const u64 style = random_() % 3;
  const double noise = random_() % 2 ? 0.1 : 1.0;
  slack_weight_ = random_() % 2 ? 100 : 0;
  fit_ = random_() % 2 ? 3 : 8;
  for (i32 box = 0; box < puzzle_.count(); ++box) {
    const double size = static_cast<double>(puzzle_.boxes[box].size);
    const double length = puzzle_.boxes[box].end - puzzle_.boxes[box].start;
    const double merit = length * (style == 0 ? 1 : style == 1 ? std::sqrt(std::sqrt(size)) : size);
    preference_[box] = merit * (1 + noise * uniform());
  }
  meter_.spend(20 * puzzle_.count());
}

std::optional<Search::Move> Search::choose_move() {
  meter_.spend(100 + 2 * puzzle_.columns);
  const double per_slack = slack_weight_ / static_cast<double>(capacity_);
  double least = std::numeric_limits<double>::infinity();
  Stretch best_valley{};
  i32 best_column = kNone;
  for (i32 next = 0; next < puzzle_.columns;) {
    const Stretch valley = outline_.stretch_from(next);
    const auto [start, end] = valley.span;
    next = end;
    if (!valley.is_valley() || outline_.is_finished(start)) continue;

    std::fill(ways_.begin() + start, ways_.begin() + end + 1, 0);
    i32 candidates = 0, spanning = kNone;
    outline_.each_candidate(valley, [&](i32 box) {
      const Span span = span_of(puzzle_.boxes[box]);
      ++candidates, ++ways_[span.start], --ways_[span.end];
      if (span.end - span.start == end - start) spanning = box;
    });
    if (candidates == 0) return Move{valley, kNone, true};
    const bool stands_alone = valley.lower_wall() == kForever && !puzzle_.constrained();
    if (stands_alone && spanning != kNone) return Move{valley, spanning, true};

    meter_.spend(3 * (end - start));
    for (i32 column = start, ways = 0; column < end; ++column) {
      if ((ways += ways_[column]) == 0) continue;
      const i64 slack = outline_.slack(column);
      const double freedom = (ways + (slack > 0)) * (1 + per_slack * static_cast<double>(slack));
      if (freedom >= least * (1 + blame_[column])) continue;
      least = freedom / (1 + blame_[column]);
      best_valley = valley;
      best_column = column;
    }
  }
  if (best_column == kNone) return std::nullopt;
  const i32 box = choose_box(best_valley, best_column);
  return Move{best_valley, box, puzzle_.rule(box).fixed != kNone};
}

// A box is worth more for each wall that it touches, and more again if it ends level with it.
i32 Search::choose_box(const Stretch& valley, i32 column) const {
  i32 best = kNone;
  double most = 0;
  outline_.each_candidate(valley, [&](i32 box) {
    const auto [start, end, size] = puzzle_.boxes[box];
    if (start > column || end <= column) return;
    double worth = preference_[box];
    const i64 top = valley.height + size;
    if (start == valley.span.start) worth *= top == valley.left_wall ? fit_ * fit_ : fit_;
    if (end == valley.span.end) worth *= top == valley.right_wall ? fit_ * fit_ : fit_;
    if (worth > most) most = worth, best = box;
  });
  return best;
}

}  // namespace planner::packing
