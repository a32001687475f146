#include "recompute/anneal.hpp"

#include <cmath>

#include "core/interrupt.hpp"
#include "recompute/moves.hpp"

namespace planner {
namespace {

// The size of the storage that a random byte of output belongs to, on average.
double typical_size(const StorageGraph& graph) {
  double bytes = 1, roots = 1;
  for (const auto& storage : graph.storages) {
    if (storage.producer != kNone) bytes += storage.size, roots += std::sqrt(storage.size);
  }
  return (bytes / roots) * (bytes / roots);
}

class Annealer {
 public:
  Annealer(const StorageGraph& graph, const Priced& start, const Annealing& settings, Dice& dice)
      : graph_(graph),
        settings_(settings),
        dice_(dice),
        grain_(typical_size(graph)),
        timeline_(graph, start.schedule.steps),
        pressure_(timeline_, settings.budget, settings.price, grain_, start.prices),
        moves_(graph, timeline_, pressure_, dice),
        best_{start.schedule.steps, timeline_.peak(), timeline_.cost()},
        best_prices_(start.prices) {}

  Priced run() {
    const int rounds = 1100;
    for (int round = 0; round < rounds && !finished(); ++round) {
      const double left = 1 - static_cast<double>(round) / rounds;
      const double cool = std::max(0.0, (left - 0.06) / (1 - 0.06));
      temperature_ = settings_.heat * settings_.price *
                     std::pow(pressure_.mean_weight() / settings_.price, 0.5) * grain_ * 0.04 *
                     (cool * cool + 0.001);
      pressure_.soften(settings_.softness * grain_ * 0.8 * cool * cool);
      pressure_.adapt(0.04 * (cool ? 1 : 2), 0.04 * (0.12 + 0.55 * cool));
      for (i64 trial = 0; timeline_.work < settings_.work / rounds * (round + 1); ++trial) {
        poll_interrupt(trial);
        try_move();
      }
    }
    return {std::move(best_), std::move(best_prices_)};
  }

 private:
  bool finished() const {
    poll_interrupt();
    return (best_.peak <= settings_.budget && best_.cost <= settings_.good_enough) ||
           std::chrono::steady_clock::now() >= settings_.deadline;
  }

  void try_move() {
    if (!moves_.try_one()) return;
    const double cost = timeline_.cost_change();
    const double penalty = pressure_.penalty_change();
    // Capping the heat by the size of the move keeps small repeats from piling up for nothing.
    const double heat = std::min(temperature_, 0.18 * std::max(std::abs(cost), std::abs(penalty)));
    if (cost + penalty > heat * dice_.exponential()) return timeline_.roll_back();
    timeline_.commit();
    pressure_.commit();
    timeline_.work += 4 * std::ssize(timeline_.windows());
    const i64 peak = timeline_.peak();
    if (Candidate{{}, peak, timeline_.cost()}.rank(settings_.budget) <
        best_.rank(settings_.budget)) {
      best_ = {timeline_.steps(), peak, timeline_.cost()};
      best_prices_ = pressure_.weights();
      timeline_.work += std::ssize(best_.steps);
    }
  }

  const StorageGraph& graph_;
  const Annealing& settings_;
  Dice& dice_;
  const double grain_;
  Timeline timeline_;
  Pressure pressure_;
  Moves moves_;
  Candidate best_;
  std::vector<double> best_prices_;
  double temperature_ = 0;
};

}  // namespace

Priced anneal(const StorageGraph& graph, const Priced& start, const Annealing& settings,
              Dice& dice) {
  return Annealer(graph, start, settings, dice).run();
}

}  // namespace planner
