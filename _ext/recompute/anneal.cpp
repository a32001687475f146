#include "recompute/anneal.hpp"

#include <cmath>

#include "core/interrupt.hpp"

namespace planner {
namespace {

// The shares and factors here and in moves.cpp have no units. A random search over convolutional,
// attention, recursive and adversarial networks together chose them, so each comment gives the
// trade that its value settles.

// The last rounds only descend: long enough to shed what the heat left, too short to waste work.
constexpr double kColdShare = 0.06;
// At first, in times the price of a typical storage. Hotter runs forget a good start.
constexpr double kTemperature = 0.04;
// The most heat for a move, in times what it changes. More lets small repeats pile up for nothing.
constexpr double kHeatPerMove = 0.18;
// The rises of all rounds together, as an exponent: prices can cross their whole range five times.
constexpr double kPriceGrowth = 48;
// In times the first guess. It keeps one stubborn window from deciding every move, and lifts fifty
// times over as the search cools, when fitting matters more than cost.
constexpr double kPriceCeiling = 100, kCeilingLift = 0.02;
// A price falls at this share of its rise: from 0.65, which lets the search cross the budget
// freely, to 0.1, which ends with every window fitting.
constexpr double kColdFall = 0.1, kWarmFall = 0.55;
// At last, in typical storages: until something fits, clearing an overflow must beat shaving it.
constexpr double kToll = 3;
// The share of the first heat that is left at the end, so that ties can still be crossed.
constexpr double kLastHeat = 0.001;
// Rounds grow with the root of the work, so a longer run has both more rounds and longer ones. The
// prices need a hundred to settle, and each round costs a pass over the windows.
constexpr double kRoundsPerRootOfWork = 0.22, kFewestRounds = 100, kMostRounds = 1500;
// Reading the clock costs about as much as a move that is turned down.
constexpr i64 kTrialsBetweenLooks = 256;
constexpr i64 kWorkBetweenLooks = 1'000'000;  // a millisecond, where single moves are slow
constexpr i64 kWorkBetweenCopies = 4;         // for each step; a fifth of the time at most

class Annealer {
 public:
  Annealer(const StorageGraph& graph, const Priced& start, const Annealing& settings,
           Random& random)
      : settings_(settings),
        random_(random),
        grain_(typical_size(graph)),
        timeline_(graph, start.schedule.steps),
        pressure_(timeline_, settings.budget, settings.price, grain_, start.prices),
        moves_(settings.moves ? settings.moves(timeline_, pressure_)
                              : std::make_unique<Moves>(graph, timeline_, pressure_, random)),
        best_{{start.schedule.steps, timeline_.peak(), timeline_.cost() + moves_->stall(true)},
              start.prices} {}

  Priced run() {
    const int rounds =
        std::clamp(kRoundsPerRootOfWork * std::sqrt(settings_.work), kFewestRounds, kMostRounds);
    for (int round = 0; round < rounds && !settings_.finished_with(best_.schedule); ++round) {
      poll_interrupt();
      const double warmth = 1 - round / (rounds * (1 - kColdShare));
      cool_to(std::max(warmth, 0.0), kPriceGrowth / rounds);
      if (round % 2 == 0) moves_->aim_at(has_fitted() ? kNone : some_overflow());
      for (i64 trial = 1; timeline_.work < settings_.work / rounds * (round + 1); ++trial) {
        try_move();
        if (trial % kTrialsBetweenLooks == 0 && settings_.finished_with(best_.schedule)) break;
        if (timeline_.work < next_look_) continue;
        next_look_ = timeline_.work + kWorkBetweenLooks;
        poll_interrupt();
        if (settings_.is_late()) break;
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
         .fall = rate * (kColdFall + kWarmFall * warmth),
         .ceiling = kPriceCeiling / (squared + kCeilingLift),
         .softness = settings_.softness * grain_ * squared,
         .toll =
             has_fitted() ? 0 : static_cast<i64>(std::min(kToll * grain_ * (1 - warmth), 0x1p60))});
    const double price = std::sqrt(settings_.price * pressure_.price_of_overflow());
    temperature_ = settings_.heat * kTemperature * price * grain_ * (squared + kLastHeat);
    moves_->begin_round(rate, warmth);
  }

  int some_overflow() {
    int run = kNone, seen = 0;
    for (const auto& window : timeline_.windows()) {
      if (window.peak() > settings_.budget && !random_.below(++seen)) run = window.peak_run;
    }
    return run;
  }

  bool accepts_trial() {
    const double work = timeline_.cost_change(), luck = random_.exponential();
    const double cost = work + moves_->stall_penalty_change();
    if (cost - pressure_.penalty() > temperature_ * luck) return false;
    const double penalty = pressure_.penalty_change();
    const double most = kHeatPerMove * std::max(std::abs(cost), std::abs(penalty));
    const double least = work == 0 ? settings_.free_heat * temperature_ : 0;
    return cost + penalty <= std::min(temperature_, std::max(most, least)) * luck;
  }

  void try_move() {
    if (!moves_->try_one()) return;
    const bool accepted = accepts_trial();
    accepted ? timeline_.commit() : timeline_.roll_back();
    moves_->end_trial(accepted);
    if (!accepted) return;
    pressure_.commit();
    if (timeline_.work < next_exact_) return;
    if (timeline_.work >= next_copy_ || (!has_fitted() && timeline_.peak() <= settings_.budget))
      keep_if_best();
  }

  void keep_if_best() {
    Candidate now{{}, timeline_.peak()};
    next_exact_ = timeline_.work;
    for (bool exact : {false, true}) {
      const i64 before = timeline_.work;
      now.cost = timeline_.cost() + moves_->stall(exact);
      next_exact_ += (1 + kWorkBetweenCopies) * (timeline_.work - before);
      if (now.rank(settings_.budget) >= best_.schedule.rank(settings_.budget)) return;
    }
    now.steps = timeline_.steps();
    timeline_.work += std::ssize(now.steps);
    next_copy_ =
        timeline_.work + kWorkBetweenCopies * (std::ssize(now.steps) - settings_.long_schedule);
    best_ = {std::move(now), pressure_.prices()};
  }

  const Annealing& settings_;
  Random& random_;
  const double grain_;
  Timeline timeline_;
  Pressure pressure_;
  std::unique_ptr<Moves> moves_;
  Priced best_;
  double temperature_ = 0;
  i64 next_copy_ = 0, next_exact_ = 0, next_look_ = 0;
};

}  // namespace

Priced anneal(const StorageGraph& graph, const Priced& start, const Annealing& settings,
              Random& random) {
  return Annealer(graph, start, settings, random).run();
}

}  // namespace planner
