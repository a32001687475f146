#include "recompute/cut.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "recompute/max_flow.hpp"

namespace planner {
namespace {

constexpr i64 kFloorWork = 20'000'000;
constexpr int kMostPrices = 24;

// Each storage and each earlier operator is a node. On the source's side of the cut, a storage is
// needed after the operator `at`, and an operator is repeated after it.
class Crossing {
 public:
  // For a floor, every write that the rules allow in place is taken to be so.
  Crossing(const StorageGraph& graph, int at, bool for_floor)
      : graph_(graph), at_(at), node_(graph.storages.size(), kNone), nodes_(2 + at) {
    std::vector<bool> operand(graph.storages.size());
    for (const auto& read : graph.reads(at))
      operand[read.storage] = !(for_floor ? read.could_overwrite : read.overwrites);
    for (int s = 0; s < std::ssize(node_); ++s) {
      const auto& storage = graph.storages[s];
      if (storage.born > at) continue;
      if (storage.born == at || storage.last_use == kNone || operand[s]) {
        fixed_bytes += storage.size;
      } else {
        node_[s] = nodes_++;
      }
    }
  }

  // `hold(storage)` and `repeat(op)` say what each choice costs.
  FlowNetwork network(auto hold, auto repeat) const {
    FlowNetwork network(nodes_);
    for (int op = 0; op < at_; ++op) {
      if (graph_.writes(op).empty()) continue;
      const i64 cost = repeat(op);
      if (cost) network.connect(op_node(op), FlowNetwork::kSink, cost);
      if (cost == FlowNetwork::kUnlimited) continue;
      for (const auto& read : graph_.reads(op)) {
        if (!read.repeated || node_[read.storage] == kNone) continue;
        network.connect(op_node(op), node_[read.storage], FlowNetwork::kUnlimited);
      }
    }
    for (int s = 0; s < std::ssize(node_); ++s) {
      if (node_[s] == kNone) continue;
      const auto& storage = graph_.storages[s];
      const int maker = storage.producer == kNone ? FlowNetwork::kSink : op_node(storage.producer);
      network.connect(node_[s], maker, hold(storage));
      if (storage.last_use > at_) {
        network.connect(FlowNetwork::kSource, node_[s], FlowNetwork::kUnlimited);
      }
    }
    return network;
  }

  bool repeats(const FlowNetwork& cut, int op) const {
    return op != kNone && cut.reached(op_node(op));
  }
  bool needs(const FlowNetwork& cut, int s) const {
    return node_[s] != kNone && cut.reached(node_[s]);
  }

  i64 fixed_bytes = 0;  // lasting sources and the operator's own operands

 private:
  static int op_node(int op) { return 2 + op; }

  const StorageGraph& graph_;
  int at_;
  std::vector<int> node_;
  int nodes_;
};

// At each operator: sources, operands, and what is read later and can no longer be remade.
std::vector<i64> unavoidable_loads(const StorageGraph& graph) {
  const auto pinned_from = [&](const StorageGraph::Storage& storage) {
    return storage.producer == kNone ? storage.born : graph.ops[storage.producer].deadline;
  };
  std::vector<i64> loads(graph.ops.size() + 1);
  for (const auto& storage : graph.storages) {
    const int from = pinned_from(storage);
    const int last = storage.last_use == kNone ? graph.finish() : storage.last_use;
    if (from <= last) loads[from] += storage.size, loads[last + 1] -= storage.size;
  }
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  loads.pop_back();
  for (int op = 0; op <= graph.finish(); ++op) {
    if (op < graph.ops[op].deadline) loads[op] += graph.ops[op].made;
    int previous = kNone;
    for (const auto& read : graph.reads(op)) {
      if (std::exchange(previous, read.storage) == read.storage) continue;
      const auto& storage = graph.storages[read.storage];
      const bool pinned = pinned_from(storage) <= op;
      if (!pinned && !read.could_overwrite) loads[op] += storage.size;
      if (pinned && read.could_overwrite && storage.last_use == op) loads[op] -= storage.size;
    }
  }
  return loads;
}

int highest(const std::vector<i64>& loads) {
  return std::ranges::max_element(loads) - loads.begin();
}

// What repeating each operator after `at` costs, with the views that later operators then need.
std::vector<i64> repeat_costs(const StorageGraph& graph, int at) {
  std::vector<i64> costs(at);
  std::vector<bool> charged(graph.ops.size());
  for (int op = 0; op < at; ++op) costs[op] = graph.ops[op].cost;
  for (int op = at + 1; op <= graph.finish(); ++op) {
    for (const auto& read : graph.reads(op)) {
      for (int v = read.view; v != kNone && v < at && !charged[v]; v = graph.ops[v].parent_view) {
        charged[v] = true;
        costs[graph.storages[read.storage].producer] += graph.ops[v].cost;
      }
    }
  }
  return costs;
}

// The steps that drop these storages by a stage, and remake each when it is next read.
std::vector<int> remake_on_demand(const StorageGraph& graph, int stage, std::vector<bool> dropped) {
  std::vector<std::vector<int>> due(graph.ops.size());
  for (int s = 0; s < std::ssize(dropped); ++s) {
    const auto& storage = graph.storages[s];
    if (dropped[s] && storage.last_use > graph.ops[storage.producer].last_stage) {
      due[graph.ops[storage.producer].last_stage].push_back(s);
    }
  }
  std::vector<int> steps, missing;
  for (int op = 0; op <= graph.finish(); ++op) {
    const std::size_t first = steps.size();
    missing = std::move(due[op]);
    if (op >= stage) {
      for (const auto& read : graph.reads(op)) missing.push_back(read.storage);
    }
    while (!missing.empty()) {
      const int s = missing.back(), maker = graph.storages[s].producer;
      missing.pop_back();
      if (!dropped[s] || !graph.can_repeat(maker, op)) continue;
      steps.push_back(maker);
      for (int made : graph.writes(maker)) dropped[made] = false;
      for (const auto& read : graph.reads(maker)) missing.push_back(read.storage);
    }
    std::sort(steps.begin() + first, steps.end());
    steps.push_back(op);
  }
  return steps;
}

struct Choice {
  double cost = 0, bytes = 0;
  std::vector<bool> dropped;
};

}  // namespace

Floor memory_floor(const StorageGraph& graph) {
  const std::vector<i64> unavoidable = unavoidable_loads(graph);
  const int tightest = highest(unavoidable);
  Floor floor{unavoidable[tightest], tightest};
  for (int at : {tightest, highest(graph.loads(graph.recorded_steps()))}) {
    const Crossing crossing(graph, at, true);
    FlowNetwork network = crossing.network(
        [](const auto& storage) { return storage.size; },
        [&](int op) { return graph.ops[op].deadline > at ? 0 : FlowNetwork::kUnlimited; });
    i64 work = kFloorWork;  // a flow that is cut short is still a lower bound
    const i64 bytes = crossing.fixed_bytes + network.saturate(work);
    if (bytes > floor.bytes) floor = {bytes, at};
  }
  return floor;
}

// The cheapest choice at a given price per byte is a minimum cut. Each next price is the one at
// which the best choices so far on either side of the budget cost the same.
CutSchedule cut_at_peak(const StorageGraph& graph, i64 budget, i64 work) {
  const std::vector<i64> loads = graph.loads(graph.recorded_steps());
  const int at = highest(loads);
  const Crossing crossing(graph, at, false);
  const std::vector<i64> costs = repeat_costs(graph, at);
  const double all_costs = std::accumulate(costs.begin(), costs.end(), 1.0 + at);
  double all_bytes = 1;
  for (const auto& storage : graph.storages) all_bytes += storage.size;

  const auto choose = [&](double price) {
    const double scale = 0x1p58 / (all_costs + price * all_bytes);
    FlowNetwork network = crossing.network(
        [&](const auto& storage) { return static_cast<i64>(storage.size * price * scale); },
        [&](int op) {
          if (!graph.can_repeat(op, at + 1)) return FlowNetwork::kUnlimited;
          return static_cast<i64>((costs[op] + 1) * scale);
        });
    network.saturate(work);
    Choice choice{0, static_cast<double>(crossing.fixed_bytes),
                  std::vector<bool>(graph.storages.size())};
    for (int op = 0; op < at; ++op) choice.cost += crossing.repeats(network, op) * (costs[op] + 1);
    for (int s = 0; s < std::ssize(graph.storages); ++s) {
      if (!crossing.needs(network, s)) continue;
      choice.dropped[s] = crossing.repeats(network, graph.storages[s].producer);
      if (!choice.dropped[s]) choice.bytes += graph.storages[s].size;
    }
    return choice;
  };

  Choice over{0, static_cast<double>(loads[at]), std::vector<bool>(graph.storages.size())};
  Choice under = over;
  double price = all_costs / all_bytes;
  for (int tries = 0; tries < kMostPrices && work > 0; ++tries) {
    Choice choice = choose(price);
    if (work <= 0) break;
    const bool bracketed = under.bytes <= budget;
    if (bracketed && (choice.bytes <= under.bytes || choice.bytes >= over.bytes)) break;
    if (!bracketed && choice.bytes > budget) {
      over = under = std::move(choice);
      if (tries == 4) break;
      price *= 4;
      continue;
    }
    (choice.bytes <= budget ? under : over) = std::move(choice);
    if (over.bytes <= under.bytes) break;
    price = (under.cost - over.cost) / (over.bytes - under.bytes);
  }
  return {remake_on_demand(graph, at + 1, over.dropped),
          remake_on_demand(graph, at + 1, under.dropped), price,
          work > 0 && under.bytes <= budget ? over.cost + price * (over.bytes - budget) : 0};
}

}  // namespace planner
