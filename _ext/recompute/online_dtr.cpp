#include "recompute/online_dtr.hpp"

#include "core/interrupt.hpp"
#include "core/sorting.hpp"
#include "recompute/online_holds.hpp"

namespace planner {
namespace {

using Outcome = OnlineRun::Outcome;

// Operators that cost nothing never reach the cost limit, so the schedule's length has one too.
constexpr i64 kMostRunsPerOp = 100, kSpareRuns = 1'000'000;
constexpr i64 kRunWork = 16;
// Each output of an operator is linked to each input. For a very wide one, only to the first few.
constexpr std::size_t kMostLinks = 4'000'000;

// Hands out storages in order of a time that each has.
class Calendar {
 public:
  explicit Calendar(std::vector<i64> times) : times_(std::move(times)), order_(order_by(times_)) {}

  void until(i64 time, auto visit) {
    for (; next_ < order_.size() && times_[order_[next_]] <= time; ++next_) visit(order_[next_]);
  }

 private:
  std::vector<i64> times_, order_;
  std::size_t next_ = 0;
};

class Runtime {
 public:
  Runtime(const Graph& graph, const StorageGraph& model, const OnlinePolicy& policy)
      : graph_(graph),
        model_(model),
        policy_(policy),
        holds_(find_holds(graph, model)),
        pool_(graph.buffers(), policy.heuristic, policy.seed),
        locks_(graph.buffers()),
        made_on_(graph.buffers(), kNone),
        copy_(graph.buffers()),
        charged_by_(graph.buffers(), kNone) {}

  OnlineRun run() {
    try {
      run_all();
    } catch (Outcome failure) {
      result_.outcome = failure;
      result_.schedule.clear();
    }
    result_.sampled = pool_.sampled;
    return std::move(result_);
  }

 private:
  // An operator that is waiting for its arguments.
  struct Frame {
    i64 op, wanted;
    bool first;
    std::size_t first_missing, next_missing;  // in `missing_`
  };

  void run_all() {
    std::vector<i64> births(graph_.buffers(), kForever), freezes = births, deaths = births;
    for (i64 s = 0; s < graph_.buffers(); ++s) {
      if (graph_.is_view(s)) continue;
      pool_[s].size = model_.storages[s].size;
      deaths[s] = holds_.freed_at[s];
      if (graph_.is_source(s)) {
        births[s] = model_.storages[s].born;
      } else if (holds_.frozen_from[s] > graph_.producer[s] && holds_.frozen_from[s] < deaths[s]) {
        freezes[s] = holds_.frozen_from[s];
      }
    }
    Calendar released(std::move(deaths)), arriving(std::move(births)), frozen(std::move(freezes));
    for (i64 op = 0; op <= graph_.ops(); ++op) {
      result_.op = op;
      released.until(op, [&](i64 s) { evict(s); });
      frozen.until(op, [&](i64 s) { pin(s); });
      arriving.until(op, [&](i64 s) { add_source(s); });
      if (op < graph_.ops()) issue(op);
    }
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (graph_.keep[b]) pin(b);
    }
  }

  // A view that no operator made is valid on any copy.
  bool valid(i64 tensor) {
    const i64 s = graph_.storage[tensor];
    return pool_[s].resident && (graph_.producer[tensor] == kNone || made_on_[tensor] == copy_[s]);
  }

  void lock(i64 storage) {
    if (locks_[storage]++ == 0) pool_.withdraw(storage);
  }

  void unlock(i64 storage) {
    if (--locks_[storage] == 0 && pool_[storage].resident) pool_.offer(storage);
  }

  void pin(i64 tensor) {
    if (!valid(tensor)) {
      begin_remaking(tensor);
      finish_frames();
    }
    lock(graph_.storage[tensor]);
  }

  void evict(i64 storage) {
    if (!pool_[storage].resident) return;
    pool_.evict(storage);
    ++copy_[storage];
    used_ -= pool_[storage].size;
  }

  void make_room(i64 bytes) {
    while (used_ + bytes > policy_.budget) {
      if (pool_.work >= next_poll_) poll_interrupt(), next_poll_ = pool_.work + 100'000;
      if (pool_.work > policy_.work_limit) throw Outcome::kThrashed;
      const int storage = pool_.choose(clock_);
      if (storage == kNone) throw Outcome::kOutOfMemory;
      evict(storage);
    }
  }

  void admit(i64 storage) {
    pool_.arrive(storage);
    used_ += pool_[storage].size;
    if (!locks_[storage]) pool_.offer(storage);
  }

  void add_source(i64 storage) {
    make_room(pool_[storage].size);
    pool_.announce(storage);
    lock(storage);
    admit(storage);
  }

  void issue(i64 op) {
    std::vector<int> parents;
    for (const auto& read : model_.reads(op)) {
      if (!graph_.is_source(read.storage)) parents.push_back(read.storage);
    }
    const auto outputs = graph_.outputs[op];
    if (parents.size() * outputs.size() > kMostLinks) {
      parents.resize(kMostLinks / outputs.size());
      pool_.sampled = true;
    }
    for (i64 output : outputs) {
      const i64 s = graph_.storage[output];
      if (s == output) {
        pool_.announce(s);
        if (holds_.frozen_from[s] <= op) lock(s);
      }
      if (graph_.is_source(s) || std::exchange(charged_by_[s], op) == op) continue;
      pool_[s].cost += graph_.cost[op];
      pool_.link(parents, s);
    }
    begin(op, outputs.empty() ? kNone : outputs[0], true);
    finish_frames();
    for (i64 output : outputs) pool_[graph_.storage[output]].stamp = clock_;
  }

  void for_each_argument(const Frame& frame, auto visit) {
    for (i64 input : graph_.inputs[frame.op]) {
      if (frame.first || !skipped_by_repeat(graph_, frame.op, input)) visit(input);
    }
  }

  void begin(i64 op, i64 wanted, bool first) {
    frames_.push_back({op, wanted, first, missing_.size(), missing_.size()});
    for_each_argument(frames_.back(), [&](i64 input) {
      pool_[graph_.storage[input]].stamp = clock_;
      valid(input) ? lock(graph_.storage[input]) : missing_.push_back(input);
    });
  }

  void begin_remaking(i64 tensor) {
    if (graph_.producer[tensor] == kNone) tensor = graph_.storage[tensor];
    begin(graph_.producer[tensor], tensor, false);
  }

  void finish_frames() {
    while (!frames_.empty()) {
      Frame& frame = frames_.back();
      if (frame.next_missing == missing_.size()) {
        execute(frame);
        missing_.resize(frame.first_missing);
        frames_.pop_back();
      } else if (const i64 tensor = missing_[frame.next_missing]; valid(tensor)) {
        lock(graph_.storage[tensor]);
        ++frame.next_missing;
      } else {
        begin_remaking(tensor);
      }
    }
  }

  void execute(const Frame& frame) {
    const i64 op = frame.op;
    if (frame.first) {
      for (const auto& read : model_.reads(op)) {
        if (read.overwrites && holds_.freed_at[read.storage] == op + 1) evict(read.storage);
      }
    }
    make_room(model_.ops[op].made);
    const i64 wanted = frame.wanted == kNone ? kNone : graph_.storage[frame.wanted];
    bool wanted_is_new = false;
    for (int s : model_.writes(op)) {
      if (pool_[s].resident) continue;
      if (s == wanted) {
        wanted_is_new = true;
      } else {
        admit(s);
      }
    }
    if (wanted_is_new) admit(wanted);
    for (i64 output : graph_.outputs[op]) {
      if (pool_[graph_.storage[output]].resident) made_on_[output] = copy_[graph_.storage[output]];
    }
    for_each_argument(frame, [&](i64 input) { unlock(graph_.storage[input]); });

    const i64 steps = std::ssize(result_.schedule);
    poll_interrupt(steps);
    result_.schedule.push_back(op);
    pool_.work += kRunWork + std::ssize(graph_.inputs[op]);
    clock_ += graph_.cost[op];
    if (!frame.first) repeat_cost_ += graph_.cost[op];
    if (repeat_cost_ > policy_.cost_limit || steps > kMostRunsPerOp * graph_.ops() + kSpareRuns) {
      throw Outcome::kThrashed;
    }
  }

  const Graph& graph_;
  const StorageGraph& model_;
  const OnlinePolicy& policy_;
  const Holds holds_;
  EvictionPool pool_;
  std::vector<int> locks_;
  std::vector<int> made_on_,
      copy_;                     // a tensor is valid if it was made on its storage's present copy
  std::vector<int> charged_by_;  // the last operator whose cost was added to each storage
  std::vector<Frame> frames_;
  std::vector<i64> missing_;
  i64 used_ = 0, clock_ = 1, repeat_cost_ = 0, next_poll_ = 0;
  OnlineRun result_;
};

}  // namespace

OnlineRun run_online(const Graph& graph, const StorageGraph& model, const OnlinePolicy& policy) {
  return Runtime(graph, model, policy).run();
}

}  // namespace planner
