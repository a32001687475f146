#include "recompute/online_pool.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace planner {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Scoring every candidate at every eviction is quadratic, so a very long list is sampled, as is
// one with very many neighbours to look at.
constexpr i64 kMostExactNeighbours = 131072;
constexpr int kLongestExactList = 16384, kSampleSize = 128;

}  // namespace

void EvictionPool::announce(int storage) {
  storages_[storage].group = groups_.size();
  groups_.push_back({storages_[storage].group, 0});
}

void EvictionPool::link(const std::vector<int>& parents, int child) {
  auto& known = storages_[child].parents;
  storages_[child].seen = ++searches_;
  for (int parent : known) storages_[parent].seen = searches_;
  for (int parent : parents) {
    if (std::exchange(storages_[parent].seen, searches_) == searches_) continue;
    known.push_back(parent);
    storages_[parent].children.push_back(child);
  }
  work += std::ssize(known);
}

void EvictionPool::arrive(int id) {
  Storage& storage = storages_[id];
  storage.resident = true;
  groups_[root(storage.group)].total -= storage.cost;
}

void EvictionPool::evict(int id) {
  Storage& storage = storages_[id];
  withdraw(id);
  storage.resident = false;
  if (heuristic_ != Heuristic::kEqClass) return;
  announce(id);
  groups_[storage.group].total = storage.cost;
  for (const auto* side : {&storage.parents, &storage.children}) {
    for (int neighbour : *side) {
      if (storages_[neighbour].resident) continue;
      const int own = root(storage.group), other = root(storages_[neighbour].group);
      if (own == other) continue;
      groups_[other].total += groups_[own].total;
      groups_[own].parent = other;
    }
  }
}

int EvictionPool::root(int group) {
  while (groups_[group].parent != group) {
    group = groups_[group].parent = groups_[groups_[group].parent].parent;
  }
  return group;
}

void EvictionPool::offer(int storage) {
  storages_[storage].place = list_.size();
  list_.push_back(storage);
  ++candidates_;
  neighbours_ += storages_[storage].counted =
      storages_[storage].parents.size() + storages_[storage].children.size();
}

void EvictionPool::withdraw(int storage) {
  int& place = storages_[storage].place;
  if (place == kNone) return;
  list_[place] = kNone;
  place = kNone;
  --candidates_;
  neighbours_ -= storages_[storage].counted;
}

void EvictionPool::compact() {
  std::erase(list_, kNone);
  for (int place = 0; place < candidates_; ++place) storages_[list_[place]].place = place;
}

int EvictionPool::choose(i64 clock) {
  if (!candidates_) return kNone;
  if (std::ssize(list_) > candidates_ + candidates_ / 8) compact();
  const auto draw = [&] {
    int storage = kNone;
    while (storage == kNone) storage = list_[random_.below(list_.size())];
    return storage;
  };
  if (heuristic_ == Heuristic::kRandom) return draw();

  const bool sampling = candidates_ > kLongestExactList || neighbours_ > kMostExactNeighbours;
  sampled |= sampling;
  const int looks = sampling
                        ? std::clamp<i64>(i64{kLongestExactList} * candidates_ / (neighbours_ + 1),
                                          8, kSampleSize)
                        : list_.size();
  work += looks;
  int chosen = kNone;
  double best = kInfinity;
  for (int look = 0; look < looks && !(chosen != kNone && best == 0); ++look) {
    const int storage = sampling ? draw() : list_[look];
    if (storage == kNone) continue;
    if (const double value = score(storage, clock, best); value <= best)
      best = value, chosen = storage;
  }
  return chosen;
}

// Exact if it is at most `best`; otherwise only known to be above it.
double EvictionPool::score(int id, i64 clock, double best) {
  const Storage& storage = storages_[id];
  if (heuristic_ == Heuristic::kLru) return storage.stamp;
  if (heuristic_ == Heuristic::kSize) return storage.size ? 1.0 / storage.size : kInfinity;
  const i64 idle = heuristic_ == Heuristic::kMsps ? 1 : clock - storage.stamp;
  const double divisor = static_cast<double>(storage.size) * idle;
  if (divisor == 0) return kInfinity;
  const double enough = best * divisor * (1 + 1e-9) + 1;
  i64 cost = storage.cost;
  if (heuristic_ == Heuristic::kEqClass) cost += neighbouring_groups_cost(id);
  if (heuristic_ == Heuristic::kFull || heuristic_ == Heuristic::kMsps) {
    cost += evicted_cost(id, &Storage::parents, enough - cost);
  }
  if (heuristic_ == Heuristic::kFull) cost += evicted_cost(id, &Storage::children, enough - cost);
  return cost / divisor;
}

// Of all that is reachable on one side through evicted storages, stopping once it is `enough`.
i64 EvictionPool::evicted_cost(int storage, std::vector<int> Storage::* side, double enough) {
  i64 cost = 0;
  ++searches_;
  pending_.assign(1, storage);
  while (!pending_.empty() && cost <= enough) {
    const auto& neighbours = storages_[pending_.back()].*side;
    pending_.pop_back();
    work += std::ssize(neighbours);
    for (int id : neighbours) {
      Storage& neighbour = storages_[id];
      if (neighbour.resident || neighbour.seen == searches_) continue;
      neighbour.seen = searches_;
      cost += neighbour.cost;
      pending_.push_back(id);
    }
  }
  return cost;
}

i64 EvictionPool::neighbouring_groups_cost(int storage) {
  i64 cost = 0;
  ++searches_;
  for (const auto* side : {&storages_[storage].parents, &storages_[storage].children}) {
    work += std::ssize(*side);
    for (int neighbour : *side) {
      if (storages_[neighbour].resident) continue;
      Group& group = groups_[root(storages_[neighbour].group)];
      if (group.seen != searches_) cost += group.total;
      group.seen = searches_;
    }
  }
  return cost;
}

}  // namespace planner
