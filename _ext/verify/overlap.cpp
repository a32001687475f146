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

}  // namespace

i64 check_disjoint(const Graph& graph, const PlanView& plan, Column end) {
  const std::vector<i64> by_address = order_by(plan.offset);
  std::vector<i64> rank = large_vector(by_address.size());
  for (i64 r = 0; r < std::ssize(by_address); ++r) rank[by_address[r]] = r;
  const auto size = [&](i64 row) { return graph.size[plan.buffer[row]]; };
  const auto top = [&](i64 row) { return plan.offset[row] + size(row); };

  RankSet live(std::ssize(by_address));
  const std::vector<i64> deaths = order_by(end);
  auto death = deaths.begin();
  i64 load = 0, peak = 0, seen = 0;
  for (i64 row : order_by(plan.start)) {
    poll_interrupt(seen++);
    for (; end[*death] <= plan.start[row]; ++death) {
      live.erase(rank[*death]);
      load -= size(*death);
    }
    if (size(row) == 0) continue;
    for (bool above : {false, true}) {
      const i64 neighbour = live.neighbour(rank[row], above);
      if (neighbour == kNone) continue;
      const i64 other = by_address[neighbour];
      if (plan.offset[other] < top(row) && plan.offset[row] < top(other)) {
        throw Fault{"overlap", plan.buffer[row], plan.start[row], plan.buffer[other]};
      }
    }
    live.insert(rank[row]);
    load += size(row);
    peak = std::max(peak, load);
  }
  return peak;
}

}  // namespace planner
