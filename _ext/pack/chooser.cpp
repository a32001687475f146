#include "pack/chooser.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace planner::packing {
namespace {

// These only steer the search. Where two values are given, some problems are solved quickly by one
// and not by the other, so each restart draws between them.

// A box that ends level with a wall merges two stretches, which nearly always outweighs its size.
constexpr double kLevelBonus = 30;
// Touching a wall leaves one gap, not two. The lower value lets size compete; the higher does not.
constexpr double kWallBonuses[] = {12, 3};
// At 100, a column with one percent of slack counts as twice as free as a full one.
constexpr double kSlackWeights[] = {0, 100};
// Preferences are scaled at random by up to this much more: to shuffle them, or just to break ties.
constexpr double kNoises[] = {2, 0.4};
// A box is worth a quarter as much if it makes the cheapest cover of its valley dearer by two.
constexpr double kDoubtPerRegret = 0.5;
// Halving at each restart remembers the conflicts of the last few runs only.
constexpr double kBlameKept = 0.5;

// Counted work, in about nanoseconds of each loop.
constexpr i64 kRestartWorkPerBox = 20, kChoiceWork = 100, kScanWorkPerColumn = 2;
constexpr i64 kValleyWorkPerColumn = 3, kSurveyWorkPerItem = 6;

}  // namespace

Chooser::Chooser(const Instance& instance, const Outline& outline, Meter& meter, u64 seed)
    : instance_(instance),
      outline_(outline),
      meter_(meter),
      random_(seed),
      tiling_(instance),
      blame_(instance.columns),
      preference_(instance.count()),
      ways_(instance.columns + 1) {}

void Chooser::restart() {
  for (double& blame : blame_) blame *= kBlameKept;
  slack_weight_ = kSlackWeights[random_() % 2];
  wall_bonus_ = kWallBonuses[random_() % 2];
  const double noise = kNoises[random_() % 2];
  const u64 style = random_() % 3;
  for (i32 box = 0; box < instance_.count(); ++box) {
    const double size = static_cast<double>(instance_.boxes[box].size);
    const double bulk[] = {1, std::sqrt(std::sqrt(size)), size};
    const double length = instance_.boxes[box].end - instance_.boxes[box].start;
    const double luck = static_cast<double>(random_() >> 11) * 0x1p-53;
    preference_[box] = length * bulk[style] * (1 + noise * luck);
  }
  meter_.spend(kRestartWorkPerBox * instance_.count());
}

std::optional<Move> Chooser::choose() {
  meter_.spend(kChoiceWork + kScanWorkPerColumn * instance_.columns);
  double least = std::numeric_limits<double>::infinity();
  Stretch best_valley{};
  i32 best_column = kNone;
  for (i32 next = 0; next < instance_.columns;) {
    const Stretch valley = outline_.stretch_from(next);
    const auto [start, end] = valley.span;
    next = end;
    if (!valley.is_valley() || outline_.is_finished(start)) continue;

    std::fill(ways_.begin() + start, ways_.begin() + end + 1, 0);
    i32 candidates = 0, spanning = kNone;
    outline_.each_candidate(valley, [&](i32 box) {
      const Span span = span_of(instance_.boxes[box]);
      ++candidates, ++ways_[span.start], --ways_[span.end];
      if (span.end - span.start == end - start) spanning = box;
    });
    if (candidates == 0) return Move{valley, kNone, true};
    const bool may_peel = valley.lower_wall() == kForever && !instance_.constrained();
    if (may_peel && spanning != kNone) return Move{valley, spanning, true};

    meter_.spend(kValleyWorkPerColumn * (end - start));
    for (i32 column = start, ways = 0; column < end; ++column) {
      if ((ways += ways_[column]) == 0) continue;
      const double slack = outline_.slack_share(column);
      const double freedom = (ways + (slack > 0)) * (1 + slack_weight_ * slack);
      if (freedom >= least * (1 + blame_[column])) continue;
      least = freedom / (1 + blame_[column]);
      best_valley = valley;
      best_column = column;
    }
  }
  if (best_column == kNone) return std::nullopt;
  const i32 box = choose_box(best_valley, best_column);
  return Move{best_valley, box, instance_.rule(box).fixed != kNone};
}

// A box is worth more for each wall that it touches, and more again if it ends level with it.
i32 Chooser::choose_box(const Stretch& valley, i32 column) {
  candidates_.clear();
  outline_.each_candidate(valley, [this](i32 box) { candidates_.push_back(box); });
  tiling_.survey(outline_, valley.span, candidates_);
  meter_.spend(kSurveyWorkPerItem *
               (valley.span.end - valley.span.start + std::ssize(candidates_)));

  i32 best = kNone;
  double most = 0;
  for (i32 box : candidates_) {
    const auto [start, end, size] = instance_.boxes[box];
    if (start > column || end <= column) continue;
    const double doubt = 1 + kDoubtPerRegret * tiling_.regret(box);
    double worth = preference_[box] / (doubt * doubt);
    const i64 top = valley.height + size;
    if (start == valley.span.start) {
      worth *= wall_bonus_ * (top == valley.left_wall ? kLevelBonus : 1);
    }
    if (end == valley.span.end) worth *= wall_bonus_ * (top == valley.right_wall ? kLevelBonus : 1);
    if (worth > most) most = worth, best = box;
  }
  return best;
}

}  // namespace planner::packing
