// The two queues of the link to the host, kept up to date as a timeline is edited.
//
// Times are those of a run that never waits. Sends queue in the order in which their storages are
// written, and fetches in the order in which they are read. A stall in one direction is taken to
// gain the other nothing, so the true stall is no more than this one.
#pragma once

#include <algorithm>
#include <vector>

#include "recompute/timeline.hpp"

namespace planner {

inline constexpr double kMostStall = 0x1p61;  // so that it can be added to a cost

struct LinkTerms {
  std::vector<i64> bytes;  // of each storage, unrounded
  double nanoseconds_per_byte = 0;
  i64 host_budget = kForever;

  double duration(int storage) const { return bytes[storage] * nanoseconds_per_byte + 1; }
};

// What some copies in a row do to a queue that is busy until time t: they stall the program for
// `stall + max(t - high, 0)`, and leave the queue busy until `clamp(t, low, high) + shift`.
struct Backlog {
  double low = -1e300, high = 1e300, shift = 0, stall = 0;

  static Backlog of_copy(double issued, double duration, double due);
  Backlog then(const Backlog& next) const;
  double busy_until() const { return low + shift; }
};

class Link {
 public:
  enum Way { kToHost, kToDevice };

  Link(const StorageGraph& graph, const LinkTerms& terms, Timeline& timeline);

  // Reads a storage's transfers from the timeline again. False if it neither has nor had any.
  bool update(int storage);
  void set_clocks();  // of the timeline, and so of every transfer

  double stall();
  bool host_overflows();
  int send_of(int storage) const;  // the run, or kNone

  // For a new transfer: when a send could end, and when a fetch should start to delay nothing.
  double earliest_end(int storage, int writer);
  double latest_start(int storage, int reader);

 private:
  struct Copy {
    int storage, anchor;  // the run that gives it its place in the queue
    Backlog backlog;
  };
  struct Queue {
    std::vector<std::vector<Copy>> windows;
    std::vector<Backlog> tree;  // a segment tree over the windows
    std::vector<int> stale;     // windows
  };
  struct Visit {
    std::vector<std::pair<Way, int>> windows;  // of its copies: the send, then the fetches
    int last_window = 0;                       // in which it is on the host
  };

  void forget(int storage);
  void add(Way way, int storage, int anchor, double issued, double due);
  void summarise(Queue& queue);
  Backlog over_windows(Queue& queue, int first, int last);
  double end_of(int run) const { return timeline_[run].clock + graph_.ops[timeline_[run].op].cost; }

  const StorageGraph& graph_;
  const LinkTerms& terms_;
  Timeline& timeline_;
  const int leaves_;
  Queue queues_[2];
  std::vector<Visit> visits_;      // of each storage to the host
  std::vector<i64> host_changes_;  // at the start of each window
  i64 sent_bytes_ = 0;
};

}  // namespace planner
