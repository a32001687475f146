#include "pack/instance.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "core/interrupt.hpp"
#include "core/sorting.hpp"

namespace planner::packing {
namespace {

struct Entry {
  Box box;
  i32 row;
};

std::vector<Entry> in_columns(const Problem& problem) {
  const auto holding_bytes_by = [&](Column time) {
    std::vector<i64> rows = order_by(time);
    std::erase_if(rows, [&](i64 row) {
      return problem.size[row] == 0 || problem.start[row] >= problem.end[row];
    });
    return std::vector<i32>(rows.begin(), rows.end());
  };
  const std::vector<i32> deaths = holding_bytes_by(problem.end),
                         births = holding_bytes_by(problem.start);
  std::vector<Entry> entries;
  entries.reserve(births.size());
  std::vector<i32> entry_of_row(problem.blocks());
  i32 column = 0;
  auto unborn = births.begin();
  for (i32 dying : deaths) {
    const auto first = unborn;
    for (; unborn != births.end() && problem.start[*unborn] < problem.end[dying]; ++unborn) {
      entry_of_row[*unborn] = static_cast<i32>(entries.size());
      entries.push_back({{column, 0, problem.size[*unborn]}, *unborn});
    }
    column += unborn != first;
    entries[entry_of_row[dying]].box.end = column;
  }
  return entries;
}

// With this order, the layout does not depend on the order of the rows.
void sort_within_columns(std::vector<Entry>& entries) {
  for (auto first = entries.begin(), last = first; first != entries.end(); first = last) {
    while (last != entries.end() && last->box.start == first->box.start) ++last;
    std::sort(first, last, [](const Entry& a, const Entry& b) {
      return std::tie(b.box.end, b.box.size, a.row) < std::tie(a.box.end, a.box.size, b.row);
    });
  }
}

// Any sum of sizes, fixed offsets and padding is a multiple of this.
i64 common_unit(const Problem& problem, const std::vector<i32>& rows) {
  i64 unit = 0;
  const auto include = [&unit](i64 value) {
    if (unit == 0 || value % unit != 0) unit = std::gcd(unit, value);
  };
  for (i32 row : rows) {
    include(problem.size[row]);
    if (problem.offset[row] != kNone) include(problem.offset[row]);
  }
  for (i64 before = 0; before != unit;) {
    before = unit;
    for (i32 row : rows) {
      const i64 alignment = problem.alignment[row];
      if (alignment != 1 && unit % alignment != 0) include(alignment);
    }
  }
  return std::max<i64>(unit, 1);
}

}  // namespace

std::vector<i64> Instance::loads() const {
  std::vector<i64> load(columns + 1);
  for (const Box& box : boxes) {
    load[box.start] += box.size;
    load[box.end] -= box.size;
  }
  load.pop_back();
  std::partial_sum(load.begin(), load.end(), load.begin());
  return load;
}

i64 Instance::lower_bound() const {
  i64 bound = boxes.empty() ? 0 : std::ranges::max(loads());
  for (i32 box = 0; box < std::ssize(rules); ++box) {
    bound = std::max(bound, rules[box].fixed + boxes[box].size);
  }
  return bound;
}

i64 Instance::top(const Offsets& offsets) const {
  i64 highest = 0;
  for (i32 box = 0; box < count(); ++box) {
    highest = std::max(highest, offsets[box] + boxes[box].size);
  }
  return highest;
}

void Compressed::copy_back(const Offsets& offsets, Offsets& by_row) const {
  for (std::size_t box = 0; box < rows.size(); ++box) by_row[rows[box]] = offsets[box] * unit;
}

Compressed compress(const Problem& problem) {
  std::vector<Entry> entries = in_columns(problem);
  sort_within_columns(entries);
  poll_interrupt();

  Compressed result;
  auto& [instance, rows, unit] = result;
  rows.resize(entries.size());
  std::ranges::transform(entries, rows.begin(), &Entry::row);
  unit = common_unit(problem, rows);
  instance.boxes.reserve(entries.size());
  for (const auto& [box, row] : entries) {
    const i64 fixed = problem.offset[row], alignment = problem.alignment[row];
    if (fixed != kNone || alignment > unit) {
      instance.rules.resize(entries.size());
      instance.rules[instance.count()] = {fixed == kNone ? kNone : fixed / unit,
                                          std::max<i64>(alignment / unit, 1)};
    }
    instance.boxes.push_back({box.start, box.end, box.size / unit});
    instance.columns = std::max(instance.columns, box.end);
  }
  return result;
}

Compressed compress(const Instance& instance, const std::vector<bool>& chosen) {
  Blocks blocks;
  for (i32 box = 0; box < instance.count(); ++box) {
    blocks.start.push_back(instance.boxes[box].start);
    blocks.end.push_back(instance.boxes[box].end);
    blocks.size.push_back(chosen[box] ? instance.boxes[box].size : 0);
    blocks.offset.push_back(instance.rule(box).fixed);
    blocks.alignment.push_back(instance.rule(box).alignment);
  }
  return compress(blocks.problem());
}

}  // namespace planner::packing
