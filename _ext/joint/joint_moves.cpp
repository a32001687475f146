#include "joint/joint_moves.hpp"

#include <algorithm>
#include <cmath>

namespace planner {
namespace {

constexpr i64 kDrawWork = 40;
// A pass over the whole schedule is followed by this many times its work in moves. Otherwise, on a
// long trace, the rounds would consist of nothing else.
constexpr i64 kWorkBetweenChores = 8;
// Past this many operators such a pass misses the cache, and takes longer than its count says.
constexpr int kOpsInCache = 20'000;
// Outputs. Looking at all of them, for each one that is touched, would take their square.
constexpr std::size_t kWidestTidied = 64;

// Large storages decide the peak, but any run may be in their way.
constexpr double kPickBySize = 0.5;
// Most shifts move one run. Each further companion is this likely.
constexpr double kCompanionChance = 0.5;

// The draws among the moves of transfers. The rest replace a repeat with a fetch.
constexpr double kNewOffloads = 0.45;
constexpr double kTransferShifts = 0.35;
constexpr double kRemovals = 0.1;
// A stall costs many times what a repeat does for each byte, so it is the last resort.
constexpr double kStallChance = 0.15;
constexpr int kTransferDraws = 8;
constexpr double kLeastStallWeight =
    0.3;  // in times the price of the bytes that could be copied meanwhile
constexpr double kStallFall = 0.5;  // of its rise, so that the search ends without needless stalls

}  // namespace

JointMoves::JointMoves(const JointModel& model, Timeline& timeline, const Pressure& pressure,
                       Random& random, Shares shares, i64 budget, double price)
    : Moves(model.graph, timeline, pressure, random),
      terms_(model.link),
      shifter_(model.graph, model.precedence, timeline, pressure, random),
      computed_(storages_by_size(model.graph, false)),
      shares_{shares.recompute, shares.reorder, shares.offload},
      charged_until_(timeline.work) {
  if (!shares.offload) return;
  link_.emplace(graph_, terms_, timeline);
  offloader_.emplace(graph_, timeline, *link_, budget);
  stall_ = link_->stall();
  stall_weight_ = std::min(price / terms_.nanoseconds_per_byte, 1.0);
  least_stall_weight_ = kLeastStallWeight * stall_weight_;
}

// Most draws of some techniques end at a glance, so turns go by the work spent and not by chance.
bool JointMoves::try_one() {
  spent_[technique_] += timeline_.work - std::exchange(charged_until_, timeline_.work);
  for (Technique other : {kRecompute, kReorder, kOffload}) {
    if (!shares_[other]) continue;
    if (spent_[other] * shares_[technique_] <= spent_[technique_] * shares_[other])
      technique_ = other;
  }
  const bool made = technique_ == kRecompute ? Moves::try_one()
                    : technique_ == kReorder ? reorder()
                                             : change_transfers();
  if (made) remove_unread_runs();
  return made;
}

void JointMoves::now_and_then(i64& due, auto chore) {
  const i64 began = timeline_.work;
  if (began < due) return;
  chore();
  due = timeline_.work +
        kWorkBetweenChores * (1 + graph_.finish() / kOpsInCache) * (timeline_.work - began);
}

void JointMoves::aim_at(int run) {
  if (run == kNone) return Moves::aim_at(run);
  now_and_then(aim_due_, [&] { Moves::aim_at(run); });
}

bool JointMoves::reorder() {
  timeline_.work += kDrawWork;
  int run;
  if (!computed_.empty() && random_.chance(kPickBySize)) {
    const auto& events =
        timeline_.events(pick(aimed_.empty() || random_.chance(0.5) ? computed_ : aimed_));
    run = events[random_.below(events.size())].run;
  } else {
    const auto& repeats = timeline_.repeats();
    run = random_.below(graph_.finish() + repeats.size());
    if (run >= graph_.finish()) run = repeats[run - graph_.finish()];
  }
  int companions = 0;
  while (random_.chance(kCompanionChance)) companions += 1 + companions / 4;
  return run != graph_.finish() && shifter_.shift(run, random_.chance(0.5), companions);
}

bool JointMoves::change_transfers() {
  timeline_.work += kDrawWork;
  double draw = random_.uniform();
  if ((draw -= kNewOffloads) < 0 || timeline_.repeats().empty()) {
    return offload_any(random_.chance(kStallChance));
  }
  if (draw >= kTransferShifts + kRemovals) return fetch_instead(pick_repeat());
  const int run = pick_transfer();
  if (run == kNone) return false;
  if (draw < kTransferShifts) return shift_transfer(run);
  return graph_.is_fetch(timeline_[run].op) && take_off_link(run);
}

int JointMoves::pick_transfer() {
  for (int draws = kTransferDraws; draws--;) {
    const int run = pick(timeline_.repeats());
    if (timeline_[run].op > graph_.finish()) return run;
  }
  return kNone;
}

bool JointMoves::offload_any(bool may_stall) {
  if (computed_.empty()) return false;
  const int storage = pick(aimed_.empty() || random_.chance(0.5) ? computed_ : aimed_);
  const auto& events = timeline_.events(storage);
  if (events.size() < 2) return false;
  const int event = random_.below(events.size() - 1);
  return pressure_.relief(events[event].run, events[event + 1].run) > 0 &&
         offloader_->offload(storage, event, may_stall);
}

// By a few runs, or by anything from a sixteenth of its own duration to sixteen times that.
bool JointMoves::shift_transfer(int run) {
  const int op = timeline_[run].op;
  const bool later = random_.chance(0.5);
  int before = later ? timeline_.successor(run) : run;
  if (random_.chance(0.5)) {
    const int storage = graph_.is_send(op) ? graph_.reads(op)[0].storage : graph_.writes(op)[0];
    const double distance = terms_.duration(storage) * (1 << random_.below(9)) / 16;
    before = offloader_->run_at(timeline_[run].clock + (later ? distance : -distance));
  }
  for (int runs = 1 + random_.exponential(); runs--;) {
    before = later ? timeline_.successor(before) : timeline_.predecessor(before);
  }
  return shifter_.move_towards(run, before);
}

bool JointMoves::fetch_instead(int repeat) {
  const int op = timeline_[repeat].op;
  if (op > graph_.finish()) return false;
  const auto made = graph_.writes(op);
  const int storage = made[random_.below(made.size())];
  editor_.remove(repeat);
  const int before = timeline_.events_before(storage, repeat);
  offloader_->offload(storage, before - 1, random_.chance(kStallChance));
  return true;
}

// The storage is held or made again instead, and the link's time may go to another.
bool JointMoves::take_off_link(int fetch) {
  const int storage = graph_.writes(timeline_[fetch].op)[0];
  editor_.remove(fetch);
  if (random_.chance(0.5)) evict_after(storage, timeline_.events_before(storage, fetch) - 1, true);
  if (random_.chance(0.5)) {
    for (int draws = kTransferDraws; draws-- && !offload_any(false);) timeline_.work += kDrawWork;
  }
  return true;
}

// A move can leave one write of a storage straight before the next.
void JointMoves::remove_unread_runs() {
  const auto is_read = [&](int run) {
    timeline_.work += kDrawWork * std::ssize(graph_.writes(timeline_[run].op));
    return editor_.first_reader(run) != kNone;
  };
  for (std::size_t i = 0; i < timeline_.touched().size(); ++i) {
    const auto& events = timeline_.events(timeline_.touched()[i]);
    timeline_.work += 4 + std::ssize(events);
    for (std::size_t e = 0; e < events.size(); ++e) {
      const bool last = e + 1 == events.size();
      if (!events[e].writes() || !(last || events[e + 1].writes())) continue;
      const int run = events[e].run;
      if (timeline_.is_repeat(run)) {
        if (graph_.writes(timeline_[run].op).size() > kWidestTidied || is_read(run)) continue;
        editor_.remove(run);
      } else if (graph_.may_reorder && !last && timeline_[events[e + 1].run].op == run &&
                 graph_.writes(run).size() <= kWidestTidied) {
        shifter_.drop_unused_first_run(run, events[e + 1].run);
      }
    }
  }
}

double JointMoves::stall_penalty_change() {
  trial_stall_ = stall_;
  if (!link_) return 0;
  for (int storage : timeline_.touched()) {
    if (link_->update(storage)) relinked_.push_back(storage);
  }
  if (relinked_.empty()) return 0;
  if (link_->host_overflows()) return Editor::kNoLimit;
  trial_stall_ = link_->stall();
  return stall_weight_ * (trial_stall_ - stall_);
}

void JointMoves::end_trial(bool committed) {
  if (committed) {
    stall_ = trial_stall_;
  } else {
    for (int storage : relinked_) link_->update(storage);
  }
  relinked_.clear();
}

void JointMoves::begin_round(double rate, double warmth) {
  if (!link_) return;
  now_and_then(clocks_due_, [&] { stall(true); });
  stall_weight_ *= stall_ > 0 ? 1 + rate : 1 / (1 + kStallFall * warmth * rate);
  stall_weight_ = warmth ? std::clamp(stall_weight_, least_stall_weight_, 1.0) : 1;
}

i64 JointMoves::stall(bool exact) {
  if (link_ && exact) {
    link_->set_clocks();
    stall_ = link_->stall();
  }
  return std::min(stall_, kMostStall);
}

}  // namespace planner
