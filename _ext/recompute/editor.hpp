// Edits of a timeline that bring the repeats they need, and remove those they leave unread.
#pragma once

#include <vector>

#include "recompute/pressure.hpp"
#include "recompute/random.hpp"
#include "recompute/timeline.hpp"

namespace planner {

class Editor {
 public:
  static constexpr double kNoLimit = 1e300;

  Editor(const StorageGraph& graph, Timeline& timeline, const Pressure& pressure, Random& random)
      : graph_(graph),
        timeline_(timeline),
        pressure_(pressure),
        random_(random),
        planned_(graph.ops.size()) {}

  // Repeats an operator just before a run, perhaps in place of a later repeat. Returns false,
  // having edited nothing, if supplying its inputs seems to cost `limit` or more.
  bool repeat(int op, int before, double limit, int replaces = kNone);

  // Removes a repeat. Returns the storages that it, and the repeats that went with it, read.
  const std::vector<int>& remove(int run);

  int first_reader(int run) const;  // of what a run writes, or kNone

 private:
  struct Step {
    int op;
    int replaces;  // a later repeat of the operator, or kNone
  };

  double plan_inputs(int op, double limit);
  double plan_storage(int storage, double limit);
  void abandon_plan_from(std::size_t step);

  void insert(int op, int before);
  void erase(int run);
  void suspect_last_write(int storage, int before);
  void tidy(bool postpone);

  const StorageGraph& graph_;
  Timeline& timeline_;
  const Pressure& pressure_;
  Random& random_;

  std::vector<Step> plan_;  // repeats to put before `target_`, in order
  std::vector<char> planned_;
  int target_ = 0, visits_left_ = 0;
  double price_noise_ = 1;
  std::vector<std::pair<int, int>> suspects_;  // a heap of (operator, repeat that lost a reader)
  std::vector<int> unread_, removed_reads_;
};

}  // namespace planner
