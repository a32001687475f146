#include "recompute/anneal.hpp"

#include <cmath>

#include "core/interrupt.hpp"
#include "recompute/moves.hpp"

namespace planner {
namespace {

// The constants here and in moves.cpp have no units, and were chosen by random search over
// convolutional, attention, recursive and adversarial networks together.
constexpr double kColdShare = 0.06;    // of the rounds: the last ones only descend
constexpr double kTemperature = 0.04;  // at first, in times the price of a typical storage
constexpr double kHeatPerMove = 0.18;  // at most, in times what the move itself changes
constexpr double kPriceGrowth = 48;    // the rises of all the rounds together
constexpr double kPriceCeiling = 100;  // at first; it lifts as the search cools
constexpr double kToll = 3;            // at last, in typical storages
constexpr i64 kLongSchedule = 20'000;  // steps; past this, copying the best one is rationed

// A mean that leans towards the large storages, which are the ones that matter.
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
      : settings_(settings),
        dice_(dice),
        grain_(typical_size(graph)),
        timeline_(graph, start.schedule.steps),
        pressure_(timeline_, settings.budget, settings.price, grain_, start.prices),
        moves_(graph, timeline_, pressure_, dice),
        best_{{start.schedule.steps, timeline_.peak(), timeline_.cost()}, start.prices} {}

  Priced run() {
    const int rounds = std::clamp(0.22 * std::sqrt(settings_.work), 100.0, 1500.0);
    for (int round = 0; round < rounds && !settings_.finished_with(best_.schedule); ++round) {
      poll_interrupt();
      const double warmth = 1 - round / (rounds * (1 - kColdShare));
      cool_to(std::max(warmth, 0.0), kPriceGrowth / rounds);
      if (round % 2 == 0) moves_.aim_at(has_fitted() ? kNone : some_overflow());
      for (i64 trial = 1; timeline_.work < settings_.work / rounds * (round + 1); ++trial) {
        try_move();
        if (trial % 256) continue;
        poll_interrupt();
        if (settings_.finished_with(best_.schedule)) break;
      }
    }
    keep_if_best();
    return std::move(best_);
  }

 private:
  bool has_fitted() const { return best_.schedule.peak <= settings_.budget; }

  // As it cools, prices fall ever more slowly than they rise, which ends with every window fitting.
  void cool_to(double warmth, double rate) {
    const double squared = warmth * warmth;
    pressure_.adapt(
        {.rise = rate * (warmth ? 1 : 2),
         .fall = rate * (0.1 + 0.55 * warmth),
         .ceiling = kPriceCeiling / (squared + 0.02),
         .softness = settings_.softness * grain_ * squared,
         .toll =
             has_fitted() ? 0 : static_cast<i64>(std::min(kToll * grain_ * (1 - warmth), 0x1p60))});
    const double price = std::sqrt(settings_.price * pressure_.price_of_overflow());
    temperature_ = settings_.heat * kTemperature * price * grain_ * (squared + 0.001);
  }

  int some_overflow() {
    int run = kNone, seen = 0;
    for (const auto& window : timeline_.windows()) {
      if (window.peak() > settings_.budget && !dice_.below(++seen)) run = window.peak_run;
    }
    return run;
  }

  void try_move() {
    if (!moves_.try_one()) return;
    const double cost = timeline_.cost_change(), luck = dice_.exponential();
    if (cost - pressure_.penalty() > temperature_ * luck) return timeline_.roll_back();
    const double penalty = pressure_.penalty_change();
    // Capping the heat by the size of the move keeps small repeats from piling up for nothing.
    const double heat =
        std::min(temperature_, kHeatPerMove * std::max(std::abs(cost), std::abs(penalty)));
    if (cost + penalty > heat * luck) return timeline_.roll_back();
    timeline_.commit();
    pressure_.commit();
    if (timeline_.work >= next_copy_ || (!has_fitted() && timeline_.peak() <= settings_.budget))
      keep_if_best();
  }

  void keep_if_best() {
    Candidate now{{}, timeline_.peak(), timeline_.cost()};
    if (now.rank(settings_.budget) >= best_.schedule.rank(settings_.budget)) return;
    now.steps = timeline_.steps();
    timeline_.work += std::ssize(now.steps);
    next_copy_ = timeline_.work + 4 * (std::ssize(now.steps) - kLongSchedule);
    best_ = {std::move(now), pressure_.prices()};
  }

  const Annealing& settings_;
  Dice& dice_;
  const double grain_;
  Timeline timeline_;
  Pressure pressure_;
  Moves moves_;
  Priced best_;
  double temperature_ = 0;
  i64 next_copy_ = 0;
};

}  // namespace

Priced anneal(const StorageGraph& graph, const Priced& start, const Annealing& settings,
              Dice& dice) {
  return Annealer(graph, start, settings, dice).run();
}

}  // namespace planner
