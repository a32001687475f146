// Borrowed views of the int64 arrays that traces and plans are made of.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace planner {

using i64 = std::int64_t;
using u64 = std::uint64_t;

inline constexpr i64 kNone = -1;                                // no index, or no fixed offset
inline constexpr i64 kUnset = std::numeric_limits<i64>::min();  // no time given
inline constexpr i64 kForever = std::numeric_limits<i64>::max();

constexpr i64 round_up(i64 value, i64 unit) { return (value + unit - 1) / unit * unit; }

// A stride of 0 lets a column that holds only its default take no memory.
class Column {
 public:
  Column() = default;
  Column(const i64* data, i64 size, i64 stride) : data_(data), size_(size), stride_(stride) {}
  Column(const std::vector<i64>& values) : Column(values.data(), std::ssize(values), 1) {}

  i64 operator[](i64 row) const { return data_[row * stride_]; }
  i64 size() const { return size_; }

 private:
  const i64* data_ = nullptr;
  i64 size_ = 0;
  i64 stride_ = 0;
};

// One list of indices per row: row r is values[offsets[r] .. offsets[r + 1]).
struct Lists {
  const i64* offsets = nullptr;
  const i64* values = nullptr;

  std::span<const i64> operator[](i64 row) const {
    return {values + offsets[row], values + offsets[row + 1]};
  }
};

}  // namespace planner
