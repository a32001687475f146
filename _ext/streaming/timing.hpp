// When the copies that a selection needs are issued and awaited, by running the schedule in time.
#pragma once

#include <vector>

#include "joint/timetable.hpp"
#include "streaming/load_tree.hpp"
#include "streaming/selection.hpp"

namespace planner {

// Sends leave as soon as their bytes are final. Fetches go in the order of need, each when the link
// would otherwise fall behind, or as soon after that as it fits under the limit.
class Timing {
 public:
  // With `may_hold`, a storage that would be fetched before it has left stays. The result then only
  // serves for its `away`, if that has changed.
  Timing(const Usage& usage, Away away, i64 limit, double nanoseconds_per_byte, bool may_hold);

  const Away& away() const { return away_; }
  double stall() const { return stall_; }

  // Moves the prices by this share: to 1 where copies make the step longer, and elsewhere to 0.
  void reprice(LinkPrices& prices, double share) const;

  Timetable timetable() const;

 private:
  struct Copy {
    int gap;
    int anchor;        // a send's earliest step, or the step that needs a fetch
    int send = kNone;  // of a fetch: the one that must have arrived
    double duration = 0;
    int start = kNone, end = kNone;
    double arrival = 0;
    bool queued = false;  // it had to wait for the one before
  };
  struct Queue {
    std::vector<Copy> copies;
    std::size_t issued = 0;
    double free_at = 0;
    std::vector<int> waited_for;  // before each step: the copy that set the clock, or kNone
  };

  void list_copies(double nanoseconds_per_byte);
  void run();
  void issue(Queue& queue);
  void wait(Queue& queue, int copy);
  void await_sends(double free_until);
  void issue_fetches(double next_chance);
  bool has_room(const Gap& gap, int from);

  const Usage& usage_;
  Away away_;
  const i64 limit_;
  const bool may_hold_;
  LoadTree loads_;  // with the fetches that have been issued, but without the sends in flight
  Queue sends_, fetches_;
  std::vector<int> send_before_;  // of each gap: the send that it waits for to begin, or kNone
  std::vector<double> plain_clock_, latest_issue_;  // as if nothing ever waited
  int step_ = 0, sends_ended_ = 0, blocked_until_ = 0;
  i64 leaving_ = 0;  // bytes that are only held until their sends end
  double clock_ = 0, stall_ = 0;
};

}  // namespace planner
