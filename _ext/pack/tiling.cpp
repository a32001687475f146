#include "pack/tiling.hpp"

#include <algorithm>
#include <limits>

namespace planner::packing {

void Tiling::survey(const Outline& outline, Span valley, const std::vector<i32>& candidates) {
  const auto bare = [&](i32 column) { return 1 / (outline.slack_share(column) + 0.001); };
  const auto lower = [](double& cost, double other) { cost = std::min(cost, other); };

  std::fill(before_.begin() + valley.start, before_.begin() + valley.end + 1,
            std::numeric_limits<double>::infinity());
  before_[valley.start] = 0;
  auto next = candidates.begin();
  for (i32 column = valley.start; column < valley.end; ++column) {
    for (; next != candidates.end() && boxes_[*next].start == column; ++next) {
      lower(before_[boxes_[*next].end], before_[column]);
    }
    lower(before_[column + 1], before_[column] + bare(column));
  }

  after_[valley.end] = 0;
  for (i32 column = valley.end - 1; column >= valley.start; --column) {
    after_[column] = after_[column + 1] + bare(column);
    for (; next != candidates.begin() && boxes_[next[-1]].start == column; --next) {
      lower(after_[column], after_[boxes_[next[-1]].end]);
    }
  }
  cheapest_ = after_[valley.start];
}

double Tiling::regret(i32 box) const {
  return std::max(before_[boxes_[box].start] + after_[boxes_[box].end] - cheapest_, 0.0);
}

}  // namespace planner::packing
