#include "pack/outline.hpp"

#include <algorithm>

namespace planner::packing {

Outline::Outline(const Instance& instance, Meter& meter)
    : instance_(instance),
      boxes_(instance.boxes),
      meter_(meter),
      obstacles_(instance, meter),
      unplaced_(instance, meter),
      height_(instance.columns),
      waiting_(instance.columns),
      crossing_(instance.columns + 1),
      bytes_(instance.columns + 1) {
  for (i32 box = 0; box < instance.count(); ++box) {
    floors_.push_back({obstacles_.lowest_allowed(box, 0), false});
    count_in(box, +1);
  }
}

bool Outline::restart(i64 capacity) {
  undo({0, 0});
  capacity_ = capacity;
  return has_room({0, instance_.columns}, kNone,
                  std::ranges::max(floors_, {}, &Floor::offset).offset);
}

bool Outline::place(const Stretch& valley, i32 box) {
  const Box& placed = boxes_[box];
  const i64 top = valley.height + placed.size;
  lay({box, span_of(placed), valley.height}, top);

  i64 highest = top;
  chosen_.clear();
  unplaced_.each_meeting(span_of(placed), [&](i32 other) {
    if (floors_[other].offset > top && !floors_[other].floating) return;
    const i64 offset = obstacles_.lowest_allowed(other, top);
    if (floors_[other].offset > offset) return;
    // Two boxes with one lifetime can change places, so one that cannot lie here cannot lie on
    // this one either.
    if (floors_[other].floating && !instance_.constrained() &&
        boxes_[other].start == placed.start && boxes_[other].end == placed.end) {
      chosen_.push_back(other);
    }
    set_floor(other, {offset, false});
    highest = std::max(highest, offset);
  });
  highest = std::max(highest, set_afloat(span_of(placed), top));
  return has_room(span_of(placed), valley.height, highest);
}

bool Outline::refuse(const Stretch& valley, i32 box) {
  const Span span = span_of(boxes_[box]);
  chosen_.clear();
  unplaced_.each_inside(span, [&](i32 other) {
    if (boxes_[other] == boxes_[box] && instance_.rule(other) == instance_.rule(box)) {
      chosen_.push_back(other);
    }
  });
  return has_room(span, valley.height, set_afloat(span, valley.lower_wall()));
}

bool Outline::raise(const Stretch& valley) {
  i64 level = valley.lower_wall(), smallest = kForever;
  chosen_.clear();
  unplaced_.each_inside(valley.span, [&](i32 box) {
    smallest = std::min(smallest, boxes_[box].size);
    if (floors_[box].floating) {
      chosen_.push_back(box);
    } else {
      level = std::min(level, floors_[box].offset);
    }
  });
  // A hole that a box fits in is never needed: that box could be moved down into it.
  if (level == kForever || (!instance_.constrained() && smallest <= level - valley.height)) {
    conflict_ = {valley.span.start, valley.span};
    return false;
  }
  lay({kNone, valley.span, valley.height}, level);
  for (i32 box : chosen_) {
    if (floors_[box].offset < level) set_floor(box, {level, true});
  }
  return has_room(valley.span, valley.height, std::max(level, set_afloat(valley.span, level)));
}

void Outline::undo(Mark mark) {
  for (; changes_.size() > mark.changes; changes_.pop_back()) {
    floors_[changes_.back().box] = changes_.back().floor;
  }
  for (; layers_.size() > mark.layers; layers_.pop_back()) {
    const auto [box, span, height] = layers_.back();
    std::fill(height_.begin() + span.start, height_.begin() + span.end, height);
    if (box == kNone) continue;
    unplaced_.toggle(box);
    count_in(box, +1);
  }
}

Stretch Outline::stretch_from(i32 column) const {
  const i64 height = height_[column];
  i32 end = column + 1;
  while (crossing_[end] > 0 && height_[end] == height) ++end;
  return {{column, end},
          height,
          crossing_[column] > 0 ? height_[column - 1] : kForever,
          crossing_[end] > 0 ? height_[end] : kForever};
}

Offsets Outline::offsets() const {
  Offsets offsets(floors_.size());
  std::ranges::transform(floors_, offsets.begin(), &Floor::offset);
  return offsets;
}

void Outline::set_floor(i32 box, Floor floor) {
  changes_.push_back({box, floors_[box]});
  floors_[box] = floor;
}

void Outline::lay(const Layer& layer, i64 top) {
  layers_.push_back(layer);
  std::fill(height_.begin() + layer.span.start, height_.begin() + layer.span.end, top);
  if (layer.box == kNone) return;
  unplaced_.toggle(layer.box);
  count_in(layer.box, -1);
}

void Outline::count_in(i32 box, int sign) {
  const auto [start, end, size] = boxes_[box];
  for (i32 column = start; column < end; ++column) waiting_[column] += sign * size;
  for (i32 column = start + 1; column < end; ++column) crossing_[column] += sign;
  meter_.spend(end - start);
}

// Lifts the chosen boxes, which lie in `span`, to the lowest top that a box there can have.
// Floors count only up to `wall`, so that the result owes nothing to distant columns.
// Returns the highest floor among them.
i64 Outline::set_afloat(Span span, i64 wall) {
  if (chosen_.empty()) return 0;
  const i32 alone = chosen_.size() == 1 ? chosen_[0] : kNone;
  i64 lowest_top = capacity_, highest = 0;
  unplaced_.each_meeting(span, [&](i32 box) {
    if (box == alone) return;
    lowest_top = std::min(lowest_top, std::min(floors_[box].offset, wall) + boxes_[box].size);
  });
  for (i32 box : chosen_) {
    set_floor(box, {std::max(floors_[box].offset, lowest_top), true});
    highest = std::max(highest, floors_[box].offset);
  }
  return highest;
}

// In every column and at every level, the boxes whose floors are at that level or higher must fit
// above it. Checks that, after floors within `span` have risen from `above` to at most `up_to`.
bool Outline::has_room(Span span, i64 above, i64 up_to) {
  auto [start, end] = span;
  while (crossing_[start] > 0 && height_[start - 1] < up_to) --start;
  while (crossing_[end] > 0 && height_[end] < up_to) ++end;
  meter_.spend(2 * (end - start));
  while (start < end && waiting_[start] + up_to <= capacity_) ++start;
  while (start < end && waiting_[end - 1] + up_to <= capacity_) --end;
  if (start == end) return true;

  std::fill(bytes_.begin() + start, bytes_.begin() + end + 1, 0);
  chosen_.clear();
  unplaced_.each_meeting({start, end}, [&](i32 box) {
    if (floors_[box].offset >= up_to) {
      bytes_[std::max(start, boxes_[box].start)] += boxes_[box].size;
      bytes_[std::min(end, boxes_[box].end)] -= boxes_[box].size;
    } else if (floors_[box].offset > above) {
      chosen_.push_back(box);
    }
  });
  i64 sum = 0;
  for (i32 column = start; column < end; ++column) {
    bytes_[column] = sum += bytes_[column];
    if (sum > 0 && sum > capacity_ - up_to) return overflow(column, up_to);
  }
  std::ranges::sort(chosen_, {}, [this](i32 box) { return std::pair(-floors_[box].offset, box); });
  for (i32 box : chosen_) {
    const i64 level = floors_[box].offset, size = boxes_[box].size, room = capacity_ - level;
    const i32 first = std::max(start, boxes_[box].start), stop = std::min(end, boxes_[box].end);
    meter_.spend(25 + stop - first);
    for (i32 column = first; column < stop; ++column) {
      if ((bytes_[column] += size) > room) return overflow(column, level);
    }
  }
  return true;
}

// The cause reaches as far as the walls that hold each box at `level` or above. A floating box
// needs no wall: it was lifted by a move on a valley that has this column in it.
bool Outline::overflow(i32 column, i64 level) {
  i32 left = column, right = column;
  while (left >= 0 && height_[left] < level) --left;
  while (right < instance_.columns && height_[right] < level) ++right;
  conflict_ = {column, {column, column + 1}};
  unplaced_.each_meeting(conflict_.cause, [&](i32 box) {
    if (floors_[box].offset < level) return;
    const bool held_left = boxes_[box].start <= left, held_right = boxes_[box].end > right;
    if (instance_.constrained()) {
      conflict_.cause.include(span_of(boxes_[box]));
    } else if (!floors_[box].floating) {
      const i32 wall = held_left && (!held_right || column - left < right - column) ? left : right;
      conflict_.cause.include({wall, wall + 1});
    }
  });
  return false;
}

}  // namespace planner::packing
