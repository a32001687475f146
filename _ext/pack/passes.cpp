#include "pack/passes.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "pack/first_fit.hpp"

namespace planner::packing {
namespace {

constexpr Ranking kRankings[] = {Ranking::kArea, Ranking::kEarliest, Ranking::kLongest,
                                 Ranking::kLargest};
constexpr Ranking kFitRankings[] = {Ranking::kLargest, Ranking::kArea, Ranking::kLongest};
constexpr int kQuickPasses = std::size(kRankings);
constexpr int kReweightedPasses = 3;
constexpr i64 kFirstWeight = 16;

}  // namespace

bool Passes::has_quick_pass() const { return made_ < kQuickPasses; }

bool Passes::has_pass() const {
  return made_ < kQuickPasses + first_fit_passes() + kReweightedPasses;
}

// Unlike the skyline, first fit goes back to fill holes, such as those under fixed boxes.
int Passes::first_fit_passes() const {
  return instance_.constrained() ? std::size(kFitRankings) : 1;
}

void Passes::improve(Layout& best, i64 goal, i64 limit) {
  if (made_ < kQuickPasses) {
    best.keep_if_smaller(instance_, skyline_.fill(rank(instance_, kRankings[made_])));
  } else if (const int fit = made_ - kQuickPasses; fit < first_fit_passes()) {
    Offsets offsets = only_fixed(instance_);
    const i64 share = meter_.spent() + (limit - meter_.spent()) / 2;
    if (fit_in_order(instance_, rank(instance_, kFitRankings[fit]), offsets, meter_, share)) {
      best.keep_if_smaller(instance_, std::move(offsets));
    }
  } else {
    best.keep_if_smaller(instance_, reweighted_pass(best, goal));
  }
  ++made_;
}

// Boxes that cover the columns which overflowed in earlier passes go first.
Offsets Passes::reweighted_pass(const Layout& best, i64 goal) {
  if (weights_.empty()) {
    weights_.assign(instance_.columns, kFirstWeight);
    blame_overflow(best.offsets, goal);
  }
  Offsets offsets = skyline_.fill(rank_by_weighted_length(instance_, weights_));
  if (instance_.top(offsets) > goal) blame_overflow(offsets, goal);
  return offsets;
}

// The columns in the upper half of the overflow share half as much weight again as there was.
void Passes::blame_overflow(const Offsets& offsets, i64 goal) {
  const i64 line = std::midpoint(goal, instance_.top(offsets));
  std::vector<i32> over(instance_.columns + 1);
  for (i32 box = 0; box < instance_.count(); ++box) {
    const auto [start, end, size] = instance_.boxes[box];
    if (offsets[box] + size > line) ++over[start], --over[end];
  }
  std::partial_sum(over.begin(), over.end(), over.begin());
  const i64 blamed = std::ssize(over) - std::ranges::count(over, 0);
  const i64 share = std::reduce(weights_.begin(), weights_.end()) / (2 * blamed);
  for (i32 column = 0; column < instance_.columns; ++column) {
    if (over[column] > 0) weights_[column] += share;
  }
}

}  // namespace planner::packing
