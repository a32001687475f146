#include "core/sorting.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "core/interrupt.hpp"

namespace planner {
namespace {

constexpr int kDigitBits = 11;
constexpr u64 kDigitMask = (1 << kDigitBits) - 1;
constexpr std::size_t kFewRows = 128;

struct Entry {
  u64 key;
  i64 row;
};

void stable_sort_rows(std::vector<i64>& rows, Column key) {
  const auto key_of = [key](i64 row) { return key[row]; };
  if (std::ranges::is_sorted(rows, {}, key_of)) return;
  if (rows.size() < kFewRows) {
    std::ranges::stable_sort(rows, {}, key_of);
    return;
  }

  const u64 lowest = key[std::ranges::min(rows, {}, key_of)];
  std::vector<Entry> entries(rows.size()), spare(rows.size());
  u64 used_bits = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    entries[i] = {static_cast<u64>(key[rows[i]]) - lowest, rows[i]};
    used_bits |= entries[i].key;
  }
  const int width = std::bit_width(used_bits);
  for (int shift = std::countr_zero(used_bits); shift < width; shift += kDigitBits) {
    poll_interrupt();
    std::array<std::size_t, kDigitMask + 1> next{};
    for (const Entry& entry : entries) ++next[entry.key >> shift & kDigitMask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::size_t{0});
    for (const Entry& entry : entries) spare[next[entry.key >> shift & kDigitMask]++] = entry;
    std::swap(entries, spare);
  }
  std::ranges::transform(entries, rows.begin(), &Entry::row);
}

}  // namespace

std::vector<i64> order_by(Column key) {
  std::vector<i64> rows(key.size());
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
