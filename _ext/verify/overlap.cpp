#include "verify/overlap.hpp"

#include <algorithm>
#include <bit>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"

namespace planner {
namespace {

// A set of small integers as a 64-way tree of bits, so a neighbour is a few words away.
class RankSet {
 public:
  explicit RankSet(i64 ranks) {
    do {
      ranks = ranks / 64 + 1;
      levels_.emplace_back(ranks);
    } while (ranks > 1);
  }

  void insert(i64 rank) {
    for (auto& level : levels_) {
      level[rank / 64] |= bit(rank);
      rank /= 64;
    }
  }

  void erase(i64 rank) {
    for (auto& level : levels_) {
      if ((level[rank / 64] &= ~bit(rank)) != 0) return;
      rank /= 64;
    }
  }

  // The nearest member above or below `rank`, or kNone.
  i64 neighbour(i64 rank, bool above) const {
    const auto nearest = [above](u64 word) -> i64 {
      return above ? std::countr_zero(word) : 63 - std::countl_zero(word);
    };
    for (std::size_t depth = 0; depth < levels_.size(); ++depth, rank /= 64) {
      const u64 lower_bits = bit(rank) - 1;
      const u64 word = levels_[depth][rank / 64] & (above ? ~(lower_bits | bit(rank)) : lower_bits);
      if (word == 0) continue;
      i64 found = rank / 64 * 64 + nearest(word);
      while (depth-- > 0) found = found * 64 + nearest(levels_[depth][found]);
      return found;
    }
    return kNone;
  }

 private:
  static u64 bit(i64 rank) { return u64{1} << (rank % 64); }

  std::vector<std::vector<u64>> levels_;
};

struct Ranks {
  std::vector<i64> of_row;
  i64 count = 0;
};

// Equal offsets share a rank. Plans reuse addresses, so what is kept for each rank stays in cache.
Ranks rank_offsets(Column offset) {
  Ranks ranks{large_vector(offset.size())};
  i64 previous = kNone;
  for (i64 row : order_by(offset)) {
    ranks.count += offset[row] != previous;
    previous = offset[row];
    ranks.of_row[row] = ranks.count - 1;
  }
  return ranks;
}

}  // namespace

i64 check_disjoint(const Graph& graph, const PlanView& plan, Column end) {
  const auto [rank, addresses] = rank_offsets(plan.offset);
  const auto size = [&](i64 row) { return graph.size[plan.buffer[row]]; };
  const auto top = [&](i64 row) { return plan.offset[row] + size(row); };
  // A copy that is written over in the step that fetches it lies wholly under its successor.
  const auto is_empty = [&](i64 row) { return size(row) == 0 || end[row] == plan.start[row]; };

  RankSet live(addresses);
  std::vector<i64> occupant = large_vector(addresses, kNone);
  const auto check_apart = [&](i64 row, i64 near_rank) {
    const i64 other = near_rank == kNone ? kNone : occupant[near_rank];
    if (other != kNone && plan.offset[other] < top(row) && plan.offset[row] < top(other)) {
      throw Fault{"overlap", plan.buffer[row], plan.start[row], plan.buffer[other]};
    }
  };

  const std::vector<i64> deaths = order_by(end);
  auto death = deaths.begin();
  i64 load = 0, peak = 0, seen = 0;
  for (i64 row : order_by(plan.start)) {
    poll_interrupt(seen++);
    for (; death != deaths.end() && end[*death] <= plan.start[row]; ++death) {
      if (is_empty(*death)) continue;
      live.erase(rank[*death]);
      occupant[rank[*death]] = kNone;
      load -= size(*death);
    }
    if (is_empty(row)) continue;
    check_apart(row, rank[row]);
    for (bool above : {false, true}) check_apart(row, live.neighbour(rank[row], above));
    live.insert(rank[row]);
    occupant[rank[row]] = row;
    load += size(row);
    peak = std::max(peak, load);
  }
  return peak;
}

}  // namespace planner
