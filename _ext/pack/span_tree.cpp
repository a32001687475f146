#include "pack/span_tree.hpp"

#include <algorithm>
#include <bit>

#include "core/interrupt.hpp"

namespace planner::packing {

SpanTree::SpanTree(const Instance& instance)
    : leaves_(std::bit_ceil(static_cast<unsigned>(instance.count() / kLeafSize + 1))),
      nodes_(2 * leaves_) {
  points_.reserve(instance.count());
  for (const Box& box : instance.boxes) {
    points_.push_back({box.start, box.end, kNoRank, static_cast<i32>(points_.size())});
  }
  for (i64 width = i64{leaves_} * kLeafSize; width > kLeafSize; width /= 2) {
    poll_interrupt();
    for (i64 from = 0; from + width / 2 < instance.count(); from += width) {
      const auto part = std::span(points_).subspan(from, std::min(width, instance.count() - from));
      i32 earliest_start = kNoRank, latest_start = 0, earliest_end = kNoRank, latest_end = 0;
      for (const Point& point : part) {
        earliest_start = std::min(earliest_start, point.start);
        latest_start = std::max(latest_start, point.start);
        earliest_end = std::min(earliest_end, point.end);
        latest_end = std::max(latest_end, point.end);
      }
      const bool by_start = latest_start - earliest_start >= latest_end - earliest_end;
      const auto key = by_start ? &Point::start : &Point::end;
      if (std::ranges::is_sorted(part, {}, key)) continue;
      std::ranges::nth_element(part, part.begin() + width / 2, {}, key);
    }
  }
}

void SpanTree::fill(const Order& order) {
  std::vector<i32> ranks(order.size());
  for (i32 rank = 0; i32 box : order) ranks[box] = rank++;
  for (Point& point : points_) point.rank = ranks[point.box];
  for (i32 leaf = 0; leaf < leaves_; ++leaf) nodes_[leaves_ + leaf] = summary_of_leaf(leaf);
  for (i32 node = leaves_ - 1; node > 0; --node) nodes_[node] = summary_of_children(node);
}

SpanTree::Node SpanTree::summary_of_leaf(i32 leaf) const {
  Node summary{kNoRank, 0, 0, 0, -1, kNoRank};
  const i32 stop = std::min<i64>((leaf + 1) * kLeafSize, std::ssize(points_));
  for (i32 at = leaf * kLeafSize; at < stop; ++at) {
    const Point& point = points_[at];
    if (point.rank == kNoRank) continue;
    summary.latest_start = std::max(summary.latest_start, point.start);
    summary.earliest_end = std::min(summary.earliest_end, point.end);
    if (point.rank < summary.rank) {
      summary = {point.rank,          at, point.start, point.end, summary.latest_start,
                 summary.earliest_end};
    }
  }
  return summary;
}

SpanTree::Node SpanTree::summary_of_children(i32 node) const {
  const Node &left = nodes_[2 * node], &right = nodes_[2 * node + 1];
  Node summary = nodes_[2 * node + (right.rank < left.rank)];
  summary.latest_start = std::max(left.latest_start, right.latest_start);
  summary.earliest_end = std::min(left.earliest_end, right.earliest_end);
  return summary;
}

i32 SpanTree::take_best(i32 start, i32 end) {
  i32 best_rank = kNoRank, best = kNone;
  i32 pending[64] = {1};
  for (int depth = 1; depth > 0;) {
    const i32 index = pending[--depth];
    const Node& node = nodes_[index];
    if (node.rank >= best_rank || node.latest_start < start || node.earliest_end > end) continue;
    if (node.best_start >= start && node.best_end <= end) {
      best_rank = node.rank;
      best = node.best;
    } else if (index < leaves_) {
      const i32 better = 2 * index + (nodes_[2 * index].rank != node.rank);
      pending[depth++] = better ^ 1;
      pending[depth++] = better;
    } else {
      const i32 from = (index - leaves_) * kLeafSize;
      const i32 stop = std::min<i64>(from + kLeafSize, std::ssize(points_));
      for (i32 at = from; at < stop; ++at) {
        const Point& point = points_[at];
        if (point.rank < best_rank && point.start >= start && point.end <= end) {
          best_rank = point.rank;
          best = at;
        }
      }
    }
  }
  if (best == kNone) return kNone;

  points_[best].rank = kNoRank;
  i32 index = leaves_ + best / kLeafSize;
  for (Node summary = summary_of_leaf(best / kLeafSize); summary != nodes_[index];) {
    nodes_[index] = summary;
    if ((index /= 2) == 0) break;
    summary = summary_of_children(index);
  }
  return points_[best].box;
}

}  // namespace planner::packing
