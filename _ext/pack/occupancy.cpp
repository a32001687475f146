#include "pack/occupancy.hpp"

#include <algorithm>

#include "core/large.hpp"

namespace planner::packing {
namespace {

constexpr i32 kCachedNodes = 4096;  // the top of the tree, which every box visits

void fetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // or GCC removes the callers, as having no effect
}

// The first range that ends above `address`. Most often there is none, or it is near.
template <class Iterator>
Iterator first_ending_above(Iterator first, Iterator stop, i64 address) {
  if (first == stop || stop[-1].to <= address) return stop;
  i64 step = 1;
  for (; step < stop - first && first[step - 1].to <= address; step *= 4) first += step;
  return std::partition_point(first, first + std::min<i64>(step, stop - first),
                              [address](const auto& range) { return range.to <= address; });
}

}  // namespace

template <class Visit>
void Occupancy::each_covering_node(const Box& box, Visit visit) const {
  for (i32 left = leaves_ + box.start, right = leaves_ + box.end; left < right;
       left /= 2, right /= 2) {
    if (left & 1) visit(left++);
    if (right & 1) visit(--right);
  }
}

Occupancy::Occupancy(const Instance& instance, Meter& meter)
    : meter_(meter),
      leaves_(instance.columns),
      nodes_(large_vector<Node>(2 * leaves_)),
      covers_some_box_(2 * leaves_) {
  for (const Box& box : instance.boxes) {
    each_covering_node(box, [this](i32 node) { covers_some_box_[node] = true; });
  }
  const std::vector<i64> loads = instance.loads();
  peak_column_ = static_cast<i32>(std::ranges::max_element(loads) - loads.begin());
}

// Returns false if all of the range was there already.
bool Occupancy::add(Ranges& ranges, Range range) {
  const bool is_on_top = !ranges.empty() && ranges.back().from <= range.from;
  const auto first = first_ending_above(is_on_top ? ranges.end() - 1 : ranges.begin(), ranges.end(),
                                        range.from - 1);
  if (first == ranges.end() || first->from > range.to) {
    ranges.insert(first, range);
    return true;
  }
  if (first->from <= range.from && range.to <= first->to) return false;
  auto last = first;
  while (last + 1 != ranges.end() && last[1].from <= range.to) ++last;
  *first = {std::min(first->from, range.from), std::max(last->to, range.to)};
  ranges.erase(first + 1, last + 1);
  return true;
}

void Occupancy::take(const Box& box, i64 offset) {
  meter_.spend(600);
  const Range range{offset, offset + box.size};
  if (covers_peak(box)) add(at_peak_, range);
  each_covering_node(box, [&](i32 node) {
    if (node < leaves_) add(nodes_[node].throughout, range);
    while (node > 0 && (!covers_some_box_[node] || add(nodes_[node].sometime, range))) node /= 2;
  });
}

void Occupancy::prefetch(const Box& sooner, const Box& later) const {
  const auto near_ends = [this](const Box& box, auto visit) {
    for (i32 leaf : {leaves_ + box.start, leaves_ + box.end - 1}) {
      for (i32 node = leaf; node > kCachedNodes; node /= 2) {
        visit(nodes_[node]);
        visit(nodes_[node ^ 1]);
      }
    }
  };
  near_ends(later, [](const Node& node) { fetch(&node); });
  near_ends(sooner, [](const Node& node) {
    for (const Ranges* ranges : {&node.throughout, &node.sometime}) {
      if (ranges->empty()) continue;
      fetch(&ranges->front());
      fetch(&ranges->back());
    }
  });
}

void Occupancy::gather_cursors(const Box& box) {
  cursors_.clear();
  const auto consult = [this](const Ranges& ranges) {
    if (!ranges.empty()) cursors_.push_back({ranges.data(), ranges.data() + ranges.size()});
  };
  if (covers_peak(box)) consult(at_peak_);
  each_covering_node(box, [&](i32 node) { consult(nodes_[node].sometime); });
  // Every node above the first column or the last, once.
  for (i32 left = (leaves_ + box.start) / 2, right = (leaves_ + box.end - 1) / 2;
       left + right > 0;) {
    const i32 node = std::max(left, right);
    consult(nodes_[node].throughout);
    if (left == node) left /= 2;
    if (right == node) right /= 2;
  }
}

i64 Occupancy::lowest_gap(const Box& box, i64 alignment, i64 from) {
  gather_cursors(box);
  i64 offset = round_up(from, alignment), steps = 10;
  for (i64 before = kNone; before != offset;) {
    before = offset;
    steps += std::ssize(cursors_);
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      auto& [next, stop] = cursors_[i];
      if (next->from >= offset + box.size) continue;
      if (next->to <= offset) next = first_ending_above(next, stop, offset);
      for (; next != stop && next->from < offset + box.size; ++next, ++steps) {
        offset = std::max(offset, alignment == 1 ? next->to : round_up(next->to, alignment));
      }
      if (next == stop) {
        cursors_[i--] = cursors_.back();
        cursors_.pop_back();
      }
    }
  }
  meter_.spend(8 * steps);
  return offset;
}

}  // namespace planner::packing
