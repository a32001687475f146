#include "recompute/pressure.hpp"

namespace planner {

Pressure::Pressure(Timeline& timeline, i64 budget, double price, double grain,
                   std::vector<double> weights)
    : timeline_(timeline),
      budget_(budget),
      first_price_(price),
      grain_(grain),
      weights_(std::move(weights)),
      relief_(timeline.windows().size() + 1),
      strain_(relief_.size()) {
  weights_.resize(timeline.windows().size(), price * 0.3);
  for (const auto& window : timeline.windows()) {
    overflows_.push_back(overflow(overflows_.size(), window.entry, window.peak()));
  }
  refresh();
}

double Pressure::overflow(int window, i64 entry, i64 peak) {
  return peak > budget_ ? timeline_.overflow(window, budget_ - entry) : peak - budget_;
}

double Pressure::penalty_change() {
  double change = 0;
  trial_overflows_.clear();
  timeline_.measure([&](int w, i64 entry, i64 peak) {
    const double over = overflow(w, entry, peak);
    trial_overflows_.emplace_back(w, over);
    if (std::max(over, overflows_[w]) > -softness_)
      change += weights_[w] * (excess(over) - excess(overflows_[w]));
  });
  return change;
}

void Pressure::commit() {
  for (auto [window, over] : trial_overflows_) overflows_[window] = over;
  refresh();
}

double Pressure::mean_weight() const {
  double sum = first_price_, count = 1;
  for (std::size_t w = 0; w < weights_.size(); ++w) {
    if (overflows_[w] > 0) sum += weights_[w], ++count;
  }
  return sum / count;
}

void Pressure::adapt(double rise, double fall) {
  for (std::size_t w = 0; w < weights_.size(); ++w) {
    weights_[w] *= timeline_.windows()[w].peak() > budget_ ? 1 + rise : 1 / (1 + fall);
    weights_[w] = std::clamp(weights_[w], first_price_ * 0.01, first_price_ * 200);
  }
  refresh();
}

void Pressure::refresh() {
  const double per_byte = 0.5 / softness_, per_grain = 1 / (2 * softness_ + grain_);
  double relief = 0, strain = 0;
  for (std::size_t w = 0; w < weights_.size(); ++w) {
    const double over = timeline_.windows()[w].peak() - budget_ + softness_ - 0.5;
    if (over + grain_ > 0) {
      relief += weights_[w] * std::clamp(over * per_byte, 0.0, 1.0);
      strain += weights_[w] * std::min((over + grain_) * per_grain, 1.0);
    }
    relief_[w + 1] = relief;
    strain_[w + 1] = strain;
  }
}

}  // namespace planner
