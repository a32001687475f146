// The boxes that a search has yet to place, looked up by time a word at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "pack/instance.hpp"
#include "pack/meter.hpp"

namespace planner::packing {

// Half-open, in columns.
struct Span {
  i32 start, end;

  bool meets(Span other) const { return start < other.end && other.start < end; }
  void include(Span other) { *this = {std::min(start, other.start), std::max(end, other.end)}; }
};

inline Span span_of(const Box& box) { return {box.start, box.end}; }

// Takes one bit for each pair of a box and a column.
class Unplaced {
 public:
  Unplaced(const Instance& instance, Meter& meter)
      : meter_(meter),
        words_(instance.count() / 64 + 1),
        present_(words_),
        outliving_(words_ * (instance.columns + 1)),
        first_from_(instance.columns + 1, instance.count()) {
    for (i32 box = instance.count() - 1; box >= 0; --box) {
      toggle(box);
      outliving_[(instance.boxes[box].end - 1) * words_ + box / 64] |= u64{1} << box % 64;
      first_from_[instance.boxes[box].start] = box;
    }
    for (i32 column = instance.columns - 1; column >= 0; --column) {
      first_from_[column] = std::min(first_from_[column], first_from_[column + 1]);
    }
    for (i64 at = words_ * instance.columns - 1; at >= 0; --at) {
      outliving_[at] |= outliving_[at + words_];
    }
    meter.spend(4 * std::ssize(outliving_));
  }

  void toggle(i32 box) { present_[box / 64] ^= u64{1} << box % 64; }

  template <class Visit>
  void each_meeting(Span span, Visit visit) const {
    each(0, first_from_[span.end], &outliving_[span.start * words_], 0, visit);
  }

  template <class Visit>
  void each_inside(Span span, Visit visit) const {
    each(first_from_[span.start], first_from_[span.end], &outliving_[span.end * words_], ~u64{0},
         visit);
  }

 private:
  template <class Visit>
  void each(i32 first, i32 stop, const u64* filter, u64 invert, Visit visit) const {
    i64 work = 10;
    for (i32 word = first / 64; word * 64 < stop; ++word, ++work) {
      u64 bits = present_[word] & (filter[word] ^ invert);
      if (word == first / 64) bits &= ~u64{0} << first % 64;
      if (word == stop / 64) bits &= (u64{1} << stop % 64) - 1;
      for (; bits; bits &= bits - 1, work += 4) visit(word * 64 + std::countr_zero(bits));
    }
    meter_.spend(work);
  }

  Meter& meter_;
  i64 words_;
  std::vector<u64> present_;
  std::vector<u64> outliving_;   // for each column, the boxes that end after its start
  std::vector<i32> first_from_;  // for each column, the first box that starts there or later
};

}  // namespace planner::packing
