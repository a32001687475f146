// The terms of MegEngine's eviction score, kept up to date as storages come and go.
#pragma once

#include <cmath>
#include <vector>

#include "core/graph.hpp"

namespace planner::dtr {

// A positive number with a range of its own. The terms count paths, so they double at every
// diamond and a deep network overflows a double.
class Huge {
 public:
  Huge(double value = 1) : mantissa_(value) {}

  void operator+=(Huge other) {
    if (other.scale_ > scale_) std::swap(*this, other);
    if (other.scale_ == scale_) mantissa_ += other.mantissa_;
    if (other.scale_ == scale_ - 1) mantissa_ += other.mantissa_ / kStep;
    if (mantissa_ >= kStep) {
      mantissa_ /= kStep;
      ++scale_;
    }
  }

  double log() const { return std::log(mantissa_) + scale_ * std::log(kStep); }

 private:
  static constexpr double kStep = 0x1p256;
  double mantissa_;
  int scale_ = 0;
};

// A trace seen as storages only: a read of a view is a read of its storage.
struct Storages {
  Storages(const Graph& graph, i64 unit);

  std::vector<i64> size;                  // rounded
  std::vector<std::vector<i64>> readers;  // per storage, in order
  std::vector<std::vector<i64>> inputs;   // per operator, each once
  std::vector<std::vector<i64>> outputs;  // per operator
  std::vector<i64> deadline;  // per operator: the last one that a repeat may precede, or kNone
};

struct Weights {
  double memory = 1, time = 1;
  bool time_from_bytes = false;
};

// A change in what is live invalidates only the terms that can see it through absent storages,
// and they are worked out again only when asked for.
class Scores {
 public:
  Scores(const Graph& graph, const Storages& storages, Weights weights);

  bool live(i64 storage) const { return live_[storage]; }
  void set_live(i64 storage, bool live);

  // The logarithm of (F T)^time M^memory / size.
  double log_score(i64 storage) {
    return score_known_[storage] ? score_[storage] : rescore(storage);
  }

  // The last operator before which it can be made again from what is live now, or kNone.
  i64 deadline(i64 storage) { return ancestry(storage).deadline; }

 private:
  struct Ancestry {
    Huge time, memory;
    i64 deadline = kNone;
  };

  const Ancestry& ancestry(i64 storage) {
    if (!ancestry_known_[storage]) trace_ancestry(storage);
    return ancestry_[storage];
  }
  void trace_ancestry(i64 storage);
  void count_paths(i64 storage);
  double rescore(i64 storage);

  const Graph& graph_;
  const Storages& storages_;
  const Weights weights_;
  std::vector<double> op_time_, score_;
  std::vector<Ancestry> ancestry_;
  std::vector<Huge> paths_;
  std::vector<char> live_, ancestry_known_, paths_known_, score_known_;
  std::vector<i64> pending_;
};

}  // namespace planner::dtr
