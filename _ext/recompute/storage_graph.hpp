// A trace as recompute planners see it: operators that read and write whole storages.
//
// Repeats are placed in stages. Stage j holds the repeats that come just before the first run of
// operator j. One extra operator, the finish, reads everything that is kept. View operators are
// never repeated explicitly: `with_views` adds the ones that a schedule needs.
//
// A transfer is a pair of further operators, numbered after the finish. The send reads the storage
// and writes an empty one that stands for the host's copy; the fetch reads that, and writes the
// storage. A send's place in a schedule is where it ends, and a fetch's is where it starts.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "core/graph.hpp"

namespace planner {

inline bool skipped_by_repeat(const Graph& graph, i64 op, i64 input) {
  return graph.repeat_skips_updates[op] && graph.changes(op, input);
}

// For each operator, the last stage in which the plan rules allow a repeat of it. The operator's
// own index means never.
std::vector<i64> repeat_deadlines(const Graph& graph);

class StorageGraph {
 public:
  struct Read {
    int storage;
    int view;                      // the view operator whose result is read, or kNone
    bool overwrites;               // an output can take these bytes if this is their last read
    bool repeated;                 // a repeat reads it too
    bool could_overwrite = false;  // the rules allow it, even if a fixed offset stops our packer
  };

  struct Op {
    i64 cost = 0;      // at least 1, so that no repeat is made for nothing
    i64 made = 0;      // bytes of its outputs
    i64 arriving = 0;  // bytes of the sources that start at its first run
    int deadline = 0;  // as `repeat_deadlines` gives it
    // At most the deadline: a storage is not remade after a view of it that cannot follow.
    int last_stage = 0;
    bool follows = false;     // it is a view operator that can be run again on a new copy
    int parent_view = kNone;  // of a view operator: the one whose result it reads
  };

  struct Storage {
    i64 size = 0;
    int producer = kNone;      // kNone for a source
    int born = 0;              // the operator at whose first run it appears
    int last_use = kNone;      // kNone for a source that lasts to the finish, and for a view
    int send = kNone;          // the operator that sends it, if any may; the next one fetches it
    bool views_follow = true;  // every view of it that is read can be made again from a new copy
  };

  StorageGraph(const Graph& graph, i64 unit);

  int finish() const { return finish_; }
  bool is_send(int op) const { return op > finish_ && (op - finish_) % 2 == 1; }
  bool is_fetch(int op) const { return op > finish_ && !is_send(op); }
  void allow_transfer(int storage);
  bool can_repeat(int op, int stage) const { return op < stage && stage <= ops[op].last_stage; }

  // Sources that last to the finish are left out of these lists.
  std::span<const Read> reads(int op) const {
    return {reads_.data() + first_read_[op], reads_.data() + first_read_[op + 1]};
  }
  std::span<const int> writes(int op) const {
    return {writes_.data() + first_write_[op], writes_.data() + first_write_[op + 1]};
  }

  // Steps are operators in the order they run: the finish comes last, and no view is repeated.
  std::vector<int> recorded_steps() const;
  std::vector<i64> loads(const std::vector<int>& steps) const;  // the bytes held at each

  // The schedule of the trace that these steps stand for. Sends and fetches stay in it.
  std::vector<i64> with_views(const std::vector<int>& steps) const;

  // The reverse. It drops the repeats that this graph does not allow.
  std::vector<int> without_views(Column schedule) const;

  std::vector<Op> ops;
  std::vector<Storage> storages;  // indexed by buffer
  bool may_reorder = false;

 private:
  void add_views(const Graph& graph, std::vector<int>& view_op);
  void add_accesses(const Graph& graph, const std::vector<int>& view_op);

  int finish_;
  std::vector<Read> reads_;
  std::vector<int> writes_, first_read_, first_write_;
};

struct Candidate {
  std::vector<int> steps;
  i64 peak = kForever, cost = kForever;

  // Lower is better: of those that fit, the cheapest; of those that do not, the smallest.
  std::pair<i64, i64> rank(i64 budget) const { return {std::max(peak, budget), cost}; }
};

// A mean that leans towards the large storages, which are the ones that matter.
double typical_size(const StorageGraph& graph);

Candidate measured(const StorageGraph& graph, std::vector<int> steps);

}  // namespace planner
