#include "recompute/pressure.hpp"

namespace planner {
namespace {

constexpr double kOpeningPrice = 0.3, kLowestPrice = 0.01;  // in times the guess

}  // namespace

Pressure::Pressure(Timeline& timeline, i64 budget, double guess, double grain,
                   std::vector<double> prices)
    : timeline_(timeline),
      budget_(budget),
      guess_(guess),
      grain_(grain),
      prices_(std::move(prices)),
      overflows_(timeline.windows().size()),
      relief_(overflows_.size() + 1),
      strain_(overflows_.size() + 1) {
  prices_.resize(overflows_.size(), guess * kOpeningPrice);
}

void Pressure::adapt(const Terms& terms) {
  softness_ = std::max(terms.softness, 0.5);
  toll_ = terms.toll;
  for (std::size_t w = 0; w < prices_.size(); ++w) {
    const auto& window = timeline_.windows()[w];
    overflows_[w] = overflow(w, window.entry, window.peak());
    prices_[w] *= overflows_[w] > 0 ? 1 + terms.rise : 1 / (1 + terms.fall);
    prices_[w] = std::clamp(prices_[w], guess_ * kLowestPrice, guess_ * terms.ceiling);
  }
  refresh();
}

double Pressure::price_of_overflow() const {
  double sum = guess_, count = 1;
  for (std::size_t w = 0; w < prices_.size(); ++w) {
    if (overflows_[w] > 0) sum += prices_[w], ++count;
  }
  return sum / count;
}

double Pressure::overflow(int window, i64 entry, i64 peak) {
  return peak > budget_ ? timeline_.overflow(window, budget_ - entry, toll_) : peak - budget_;
}

double Pressure::penalty_change() {
  double change = 0;
  trial_overflows_.clear();
  timeline_.measure([&](int w, i64 entry, i64 peak) {
    const double over = overflow(w, entry, peak);
    trial_overflows_.emplace_back(w, over);
    if (std::max(over, overflows_[w]) <= -softness_) return;
    change += prices_[w] * (charged_bytes(over) - charged_bytes(overflows_[w]));
  });
  return change;
}

void Pressure::commit() {
  for (auto [window, over] : trial_overflows_) overflows_[window] = over;
  refresh();
}

void Pressure::refresh() {
  const double per_byte = 0.5 / softness_, per_grain = 1 / (2 * softness_ + grain_);
  double relief = 0, strain = 0;
  penalty_ = 0;
  for (std::size_t w = 0; w < prices_.size(); ++w) {
    const double into_price = timeline_.windows()[w].peak() - budget_ + softness_ - 0.5;
    if (into_price + grain_ > 0) {
      penalty_ += prices_[w] * charged_bytes(overflows_[w]);
      relief += prices_[w] * std::clamp(into_price * per_byte, 0.0, 1.0);
      strain += prices_[w] * std::min((into_price + grain_) * per_grain, 1.0);
    }
    relief_[w + 1] = relief;
    strain_[w + 1] = strain;
  }
  timeline_.work += 4 * std::ssize(prices_);
}

}  // namespace planner
