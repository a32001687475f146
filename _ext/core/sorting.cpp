#include "core/sorting.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "core/interrupt.hpp"
#include "core/large.hpp"

namespace planner {
namespace {

constexpr int kDigitBits = 11;
constexpr u64 kDigitMask = (1 << kDigitBits) - 1;
constexpr std::size_t kFewRows = 128;

// Sorts by bits [low, high) of each entry.
void radix_sort(std::vector<i64>& entries, int low, int high) {
  std::vector<i64> spare = large_vector(entries.size());
  for (int shift = low; shift < high; shift += kDigitBits) {
    poll_interrupt();
    std::array<std::size_t, kDigitMask + 1> next{};
    for (u64 entry : entries) ++next[entry >> shift & kDigitMask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::size_t{0});
    for (u64 entry : entries) spare[next[entry >> shift & kDigitMask]++] = entry;
    std::swap(entries, spare);
  }
}

// Each row carries as much of its key as fits above its own bits; a wider key takes more rounds.
void stable_sort_rows(std::vector<i64>& rows, Column key) {
  const auto key_of = [key](i64 row) { return key[row]; };
  if (std::ranges::is_sorted(rows, {}, key_of)) return;
  if (rows.size() < kFewRows) {
    std::ranges::stable_sort(rows, {}, key_of);
    return;
  }

  i64 lowest = kForever;
  for (i64 row = 0; row < key.size(); ++row) lowest = std::min(lowest, key[row]);
  const auto distance = [&](i64 row) { return u64(key[row]) - u64(lowest); };
  u64 used_bits = 0;
  for (i64 row = 0; row < key.size(); ++row) used_bits |= distance(row);

  const int row_bits = std::bit_width(rows.size()), width = std::bit_width(used_bits);
  for (int done = std::countr_zero(used_bits); done < width; done += 64 - row_bits) {
    for (i64& row : rows) row |= distance(row) >> done << row_bits;
    radix_sort(rows, row_bits, std::min(row_bits + width - done, 64));
    for (i64& row : rows) row &= (i64{1} << row_bits) - 1;
  }
}

}  // namespace

std::vector<i64> order_by(Column key) {
  std::vector<i64> rows = large_vector(key.size());
  std::iota(rows.begin(), rows.end(), 0);
  stable_sort_rows(rows, key);
  return rows;
}

std::vector<i64> order_by(Column key, Column tie_break) {
  std::vector<i64> rows = order_by(tie_break);
  stable_sort_rows(rows, key);
  return rows;
}

}  // namespace planner
