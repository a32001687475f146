// The moves of remat, with those that change the order and those that change transfers.
#pragma once

#include <optional>

#include "joint/offloader.hpp"
#include "joint/shifter.hpp"
#include "recompute/moves.hpp"

namespace planner {

// What one trace allows, which stays the same from run to run of the search.
struct JointModel {
  StorageGraph graph;
  Precedence precedence;
  LinkTerms link;
};

// How the counted work is divided. A technique that is switched off has no share.
struct Shares {
  double recompute = 0, reorder = 0, offload = 0;
};

class JointMoves : public Moves {
 public:
  // `price` is a guess at what a byte of memory is worth.
  JointMoves(const JointModel& model, Timeline& timeline, const Pressure& pressure, Random& random,
             Shares shares, i64 budget, double price);

  bool try_one() override;
  void aim_at(int run) override;
  double stall_penalty_change() override;
  void end_trial(bool committed) override;
  void begin_round(double rate, double warmth) override;
  i64 stall(bool exact) override;

 private:
  enum Technique { kRecompute, kReorder, kOffload };

  void now_and_then(i64& due, auto chore);
  bool reorder();
  bool change_transfers();
  bool offload_any(bool may_stall);
  bool shift_transfer(int run);
  bool fetch_instead(int repeat);
  bool take_off_link(int fetch);
  int pick_transfer();
  void remove_unread_runs();

  const LinkTerms& terms_;
  Shifter shifter_;
  std::optional<Link> link_;
  std::optional<Offloader> offloader_;
  std::vector<int> computed_;  // storages; the large ones appear many times

  double shares_[3], spent_[3] = {};
  Technique technique_ = kRecompute;
  i64 charged_until_ = 0, aim_due_ = 0, clocks_due_ = 0;

  // A stall counts for less than its time while there is none, so that a full link is a slope to
  // the search and not a wall.
  double stall_weight_ = 1, least_stall_weight_ = 1;
  double stall_ = 0, trial_stall_ = 0;
  std::vector<int> relinked_;  // the storages whose transfers the trial has changed
};

}  // namespace planner
