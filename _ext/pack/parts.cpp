#include "pack/parts.hpp"

#include <algorithm>

namespace planner::packing {
namespace {

// For each box, where its piece would end if the boxes before it were gone.
std::vector<i32> reaches(const Instance& instance) {
  std::vector<i32> reach(instance.count()), pieces;
  for (i32 box = instance.count() - 1; box >= 0; --box) {
    reach[box] = instance.boxes[box].end;
    while (!pieces.empty() && instance.boxes[pieces.back()].start < reach[box]) {
      reach[box] = std::max(reach[box], reach[pieces.back()]);
      pieces.pop_back();
    }
    pieces.push_back(box);
  }
  return reach;
}

}  // namespace

std::vector<Part> peel_and_split(const Instance& instance, Offsets& offsets) {
  const auto& boxes = instance.boxes;
  const std::vector<i32> reach = reaches(instance);
  std::vector<Part> parts;
  std::vector<i32> beneath;
  for (i32 box = 0; box < instance.count();) {
    while (!beneath.empty() && boxes[beneath.back()].end <= boxes[box].start) beneath.pop_back();
    const i64 base = beneath.empty() ? 0 : offsets[beneath.back()] + boxes[beneath.back()].size;
    // Peeling moves all else up, which a fixed offset or an alignment may forbid.
    if (reach[box] == boxes[box].end && !instance.constrained()) {
      offsets[box] = base;
      beneath.push_back(box++);
    } else {
      const i32 first = box;
      while (box < instance.count() && boxes[box].start < reach[first]) ++box;
      parts.push_back({first, box - first, base});
    }
  }
  return parts;
}

Instance extract(const Instance& instance, const Part& part) {
  Instance piece;
  const i32 origin = instance.boxes[part.first].start;
  piece.boxes.reserve(part.count);
  for (const Box& box : std::span(instance.boxes).subspan(part.first, part.count)) {
    piece.boxes.push_back({box.start - origin, box.end - origin, box.size});
    piece.columns = std::max(piece.columns, box.end - origin);
  }
  if (instance.constrained()) {
    const auto rules = std::span(instance.rules).subspan(part.first, part.count);
    if (std::ranges::count(rules, Rule{}) < part.count) {
      piece.rules.assign(rules.begin(), rules.end());
    }
  }
  return piece;
}

}  // namespace planner::packing
