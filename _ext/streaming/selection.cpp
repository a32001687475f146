#include "streaming/selection.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "streaming/load_tree.hpp"

namespace planner {
namespace {

// Of the scarcity at the peak. It makes the shorter of two gaps the better to hold.
constexpr double kLeastScarcity = 0.05;
// In typical storages. A real copy has a cost of its own, so storages far below this stay.
constexpr double kSmall = 1.0 / 64;
// Of the excess. Worth for the room taken is a poor guide for storages larger than this.
constexpr double kLarge = 1.0 / 8;
constexpr double kNoise = 3;  // so such a storage's worth changes up to fourfold, either way

}  // namespace

std::vector<i64> loads_without(const Usage& usage, const Away& away) {
  std::vector<i64> loads(usage.loads.size() + 1);
  for (std::size_t g = 0; g < away.size(); ++g) {
    if (!away[g]) continue;
    loads[usage.gaps[g].left + 1] -= usage.size(usage.gaps[g]);
    loads[usage.gaps[g].right] += usage.size(usage.gaps[g]);
  }
  loads.pop_back();
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  std::ranges::transform(loads, usage.loads, loads.begin(), std::plus());
  return loads;
}

Selection::Selection(const Usage& usage, i64 budget, i64 host_budget)
    : usage_(usage), scarcity_{0}, admitted_(usage.gaps.size(), true) {
  excess_ = std::max<i64>(std::ranges::max(usage.loads) - budget, 1);
  for (i64 load : usage.loads) {
    scarcity_.push_back(scarcity_.back() + std::max<i64>(load - budget, 0) / excess_ +
                        kLeastScarcity);
  }
  double bytes = 1, roots = 1;
  for (auto [first, last] : usage.storages) {
    bytes += usage.size(usage.gaps[first]), roots += std::sqrt(usage.size(usage.gaps[first]));
  }
  typical_size_ = (bytes / roots) * (bytes / roots);
  if (bytes > host_budget) admit(host_budget);
  least_loads_ = loads_without(usage, admitted_);
  limit_ = std::max(budget, std::ranges::max(least_loads_));
}

// The host's memory goes to the storages that can be away for longest.
void Selection::admit(i64 host_budget) {
  std::vector<Choice> storages;
  for (auto [first, last] : usage_.storages) {
    storages.push_back({first, last, 0});
    for (int g = first; g < last; ++g) storages.back().worth += room(usage_.gaps[g]);
  }
  std::ranges::stable_sort(storages, std::greater(), &Choice::worth);
  LoadTree host(std::vector<i64>(usage_.finish() + 2));
  for (auto [first, last, worth] : storages) {
    const Gap& gap = usage_.gaps[first];
    const i64 bytes = usage_.graph.size[gap.storage];
    const int from = gap.written + 1, until = usage_.gaps[last - 1].right + 1;
    if (host.most(from, until) <= host_budget - bytes) {
      host.add(from, until, bytes);
    } else {
      std::fill(&admitted_[first], &admitted_[first] + (last - first), false);
    }
  }
}

std::vector<Selection::Choice> Selection::choices(const LinkPrices& prices, Random* random) const {
  std::vector<Choice> choices;
  for (auto [first, last] : usage_.storages) {
    if (!admitted_[first]) continue;
    const auto& gaps = usage_.gaps;
    const bool is_source = usage_.graph.is_source(gaps[first].storage);
    const i64 size = usage_.size(gaps[first]);
    double factor = 1 + kSmall * typical_size_ / size;
    if (random && size > kLarge * excess_)
      factor *= (1 + kNoise * random->uniform()) / (1 + kNoise * random->uniform());
    double all_saved = 0, all_room = 0;
    // The gaps after one write share a send, which only holding the longest is likely to save.
    for (int g = first, end = first, longest = first; g < last; ++g) {
      if (g == end) {
        for (longest = g; end < last && gaps[end].written == gaps[g].written; ++end) {
          if (room(gaps[end]) > room(gaps[longest])) longest = end;
        }
      }
      const Gap& gap = gaps[g];
      const bool fetched = usage_.ends_in_fetch(gap), sent = g == longest && gap.written != kNone;
      const double saved =
          (fetched ? prices.fetch[gap.right] : 0) + (sent ? prices.send[gap.written + 1] : 0);
      if (fetched && gap.left != kNone) choices.push_back({g, g + 1, factor * saved / room(gap)});
      all_saved += saved;
      all_room += room(gap);
    }
    if (is_source) choices.push_back({first, last, factor * all_saved / all_room});
  }
  std::ranges::stable_sort(choices, std::greater(), &Choice::worth);
  return choices;
}

Away Selection::choose(i64 slack, const LinkPrices& prices, Random* random) const {
  Away away = admitted_;
  LoadTree loads(least_loads_);
  for (auto [first, last, worth] : choices(prices, random)) {
    const i64 size = usage_.size(usage_.gaps[first]);
    const i64 most = limit_ - size - (size < kSmall * typical_size_ ? 0 : slack);
    const auto is_open = [&](int g) {
      return away[g] && usage_.gaps[g].right - usage_.gaps[g].left > 1;
    };
    bool fits = true;
    for (int g = first; g < last && fits; ++g) {
      fits = !is_open(g) || loads.most(usage_.gaps[g].left + 1, usage_.gaps[g].right) <= most;
    }
    for (int g = first; g < last && fits; ++g) {
      if (is_open(g)) loads.add(usage_.gaps[g].left + 1, usage_.gaps[g].right, size);
      away[g] = false;
    }
  }
  return away;
}

}  // namespace planner
