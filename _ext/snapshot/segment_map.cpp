#include "snapshot/segment_map.hpp"

#include <algorithm>

namespace planner {

void SegmentMap::add(Segment segment) {
  if (segment.size == 0) return;
  remove(segment.address, segment.size);
  for (i64 address : {segment.address - 1, segment.end()}) {
    const Segment* neighbour = segment.expandable ? containing(address) : nullptr;
    if (!neighbour || !neighbour->expandable || neighbour->stream != segment.stream) continue;
    const Segment joined = *neighbour;
    by_address_.erase(joined.address);
    segment.address = std::min(segment.address, joined.address);
    segment.size += joined.size;
    segment.pool = joined.pool;
    segment.small = joined.small;
  }
  by_address_.emplace(segment.address, segment);
}

i64 SegmentMap::remove(i64 address, i64 size) {
  const i64 end = address + size;
  const Segment* first = containing(address);
  auto next = by_address_.lower_bound(first ? first->address : address);
  i64 removed = 0;
  while (size > 0 && next != by_address_.end() && next->first < end) {
    Segment below = next->second, above = next->second;
    next = by_address_.erase(next);
    removed += std::min(end, below.end()) - std::max(address, below.address);
    below.size = address - below.address;
    above.size = above.end() - end;
    above.address = end;
    if (below.size > 0) by_address_.emplace(below.address, below);
    if (above.size > 0) by_address_.emplace(above.address, above);
  }
  return removed;
}

Segment* SegmentMap::containing(i64 address) {
  auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Segment& segment = std::prev(after)->second;
  return address < segment.end() ? &segment : nullptr;
}

std::vector<Segment> SegmentMap::segments() const {
  std::vector<Segment> all;
  for (const auto& [address, segment] : by_address_) all.push_back(segment);
  return all;
}

}  // namespace planner
