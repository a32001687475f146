// A layout under construction, with what follows from each move, and a way to take moves back.
//
// Any layout can be let fall until each box rests on another, so boxes are only ever laid on the
// outline of those placed before. A move fails as soon as some column is sure to overflow.
#pragma once

#include <vector>

#include "pack/obstacles.hpp"
#include "pack/unplaced.hpp"

namespace planner::packing {

// A flat stretch of the outline. A wall is kForever where no unplaced box crosses that edge.
struct Stretch {
  Span span;
  i64 height, left_wall, right_wall;

  i64 lower_wall() const { return std::min(left_wall, right_wall); }
  bool is_valley() const { return lower_wall() > height; }
  Span with_walls() const {
    return {span.start - (left_wall != kForever), span.end + (right_wall != kForever)};
  }
};

// Why a move failed. The failure follows from the state of the columns in `cause` alone.
struct Conflict {
  i32 column;
  Span cause;
};

class Outline {
 public:
  struct Mark {
    std::size_t changes, layers;
  };

  Outline(const Instance& instance, Meter& meter);

  // Each of these four returns false at a conflict.
  bool restart(i64 capacity);
  bool place(const Stretch& valley, i32 box);
  bool refuse(const Stretch& valley, i32 box);  // the box cannot lie on this valley
  bool raise(const Stretch& valley);            // nothing can
  const Conflict& conflict() const { return conflict_; }

  void loosen(i64 capacity) { capacity_ = capacity; }

  Mark mark() const { return {changes_.size(), layers_.size()}; }
  void undo(Mark mark);

  Stretch stretch_from(i32 column) const;
  // The share of the capacity that may still be left empty in this column.
  double slack_share(i32 column) const {
    return static_cast<double>(capacity_ - height_[column] - waiting_[column]) /
           static_cast<double>(capacity_);
  }
  bool is_finished(i32 column) const { return waiting_[column] == 0; }

  // The boxes that may be laid on the valley.
  template <class Visit>
  void each_candidate(const Stretch& valley, Visit visit) const {
    unplaced_.each_inside(valley.span, [&](i32 box) {
      if (!floors_[box].floating && floors_[box].offset == valley.height) visit(box);
    });
  }

  Offsets offsets() const;  // once every box is placed

 private:
  // The lowest offset left to a box. If it is floating, it must rest on a box yet to be placed.
  struct Floor {
    i64 offset;
    bool floating;
  };
  struct Change {
    i32 box;
    Floor floor;
  };
  struct Layer {
    i32 box;  // kNone where a valley was raised
    Span span;
    i64 height;
  };

  void set_floor(i32 box, Floor floor);
  void lay(const Layer& layer, i64 top);
  void count_in(i32 box, int sign);
  i64 set_afloat(Span span, i64 wall);
  bool has_room(Span span, i64 above, i64 up_to);
  bool overflow(i32 column, i64 level);

  const Instance& instance_;
  const std::vector<Box>& boxes_;
  Meter& meter_;
  Obstacles obstacles_;
  Unplaced unplaced_;
  i64 capacity_ = 0;

  std::vector<Floor> floors_;
  std::vector<i64> height_;
  std::vector<i64> waiting_;   // the bytes of the unplaced boxes in each column
  std::vector<i32> crossing_;  // the unplaced boxes that enter each column from the one before
  std::vector<Change> changes_;
  std::vector<Layer> layers_;
  Conflict conflict_{};

  std::vector<i32> chosen_;  // scratch
  std::vector<i64> bytes_;   // scratch
};

}  // namespace planner::packing
