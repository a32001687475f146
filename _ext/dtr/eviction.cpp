#include "dtr/eviction.hpp"

#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"

namespace planner::dtr {
namespace {

constexpr double kLogNoReader = 44.3614195558365;  // ln 2^64, MegEngine's distance to no reader
constexpr double kTie = 1e-9;                      // rounding must not decide between equal scores

struct TooLong {};

class Pass {
 public:
  Pass(const Graph& graph, const Settings& settings)
      : graph_(graph),
        settings_(settings),
        storages_(graph, settings.unit),
        scores_(graph, storages_, settings.weights),
        state_(graph.buffers()),
        version_(graph.buffers()),
        arriving_(graph.ops()),
        expiring_(graph.ops()),
        log_distance_(graph.ops()) {
    for (i64 d = 1; d < graph.ops(); ++d) log_distance_[d] = std::log(double(d));
    for (i64 b = 0; b < graph.buffers(); ++b) {
      State& state = state_[graph.storage[b]];
      if (graph.keep[b] || graph.external[b]) state.held_through = kForever;
      if (!graph.is_source(b)) continue;
      state.held_through = std::max(state.held_through, graph.source_end(b) - 1);
      arriving_[graph.external[b] ? 0 : std::min(graph.source_start(b), graph.ops() - 1)].push_back(
          b);
    }
  }

  std::vector<i64> run() {
    for (now_ = 0; now_ < graph_.ops(); ++now_) {
      for (i64 source : arriving_[now_]) {
        add(source);
        expiring_[now_].push_back(source);
      }
      run_with_inputs(now_);
      for (i64 input : storages_.inputs[now_]) pass_reader(input);
      for (i64 input : storages_.inputs[now_]) free_if_dead(input);
      for (i64 output : storages_.outputs[now_]) free_if_dead(output);
      for (i64 storage : std::exchange(expiring_[now_], {})) free_if_dead(storage);
    }
    return std::move(schedule_);
  }

 private:
  struct State {
    i64 pins = 0;
    i64 readers_done = 0, next_reader = kNone;
    i64 held_through = kNone;    // sources and kept storages cannot leave before this operator
    i64 needed_through = kNone;  // an absent descendant may be made from it up to this operator
    i64 slot = kNone;            // in `candidates_`
  };

  void pass_reader(i64 storage) {
    ++state_[storage].readers_done;
    find_next_reader(storage);
  }

  void find_next_reader(i64 storage) {
    State& state = state_[storage];
    const std::vector<i64>& readers = storages_.readers[storage];
    state.next_reader =
        state.readers_done < std::ssize(readers) ? readers[state.readers_done] : kNone;
  }

  void add(i64 storage) {
    if (scores_.live(storage)) return;
    scores_.set_live(storage, true);
    in_use_ += storages_.size[storage];
    find_next_reader(storage);
    State& state = state_[storage];
    const i64 size = storages_.size[storage];
    // What was made only as a step to something else may go whatever its size.
    const bool large = size >= settings_.minimum_size || state.next_reader == kNone;
    if (size > 0 && large && !graph_.is_source(storage) && state.held_through == kNone) {
      state.slot = std::ssize(candidates_);
      candidates_.push_back(storage);
    }
  }

  void remove(i64 storage) {
    scores_.set_live(storage, false);
    in_use_ -= storages_.size[storage];
    State& state = state_[storage];
    if (state.slot != kNone) {
      state_[candidates_.back()].slot = state.slot;
      candidates_[std::exchange(state.slot, kNone)] = candidates_.back();
      candidates_.pop_back();
    }
    tell_ancestors(storage, next_need(storage));
  }

  i64 next_need(i64 storage) const {
    return std::max(state_[storage].next_reader, state_[storage].needed_through);
  }

  void tell_ancestors(i64 absent, i64 need) {
    if (need < now_) return;
    for (std::vector<i64> pending{absent}; !pending.empty();) {
      const i64 op = graph_.producer[pending.back()];
      pending.pop_back();
      if (op == kNone) continue;
      for (i64 parent : storages_.inputs[op]) {
        if (state_[parent].needed_through >= need) continue;
        state_[parent].needed_through = need;
        if (!scores_.live(parent)) pending.push_back(parent);
      }
    }
  }

  // Whether it can be made again for as long as anything may want it, from operator `from` on.
  bool can_leave(i64 storage, i64 from) {
    const i64 need = next_need(storage);
    return state_[storage].held_through < from &&
           (need < from || need <= scores_.deadline(storage));
  }

  void free_if_dead(i64 storage) {
    const State& state = state_[storage];
    if (!scores_.live(storage) || state.next_reader != kNone) return;
    if (can_leave(storage, now_ + 1)) {
      remove(storage);
    } else if (const i64 last = std::max(state.held_through, state.needed_through);
               last < graph_.ops()) {
      expiring_[last].push_back(storage);
    }
  }

  void make_room(i64 bytes) {
    while (in_use_ + bytes >= settings_.threshold) {
      poll_interrupt();
      i64 victim = kNone;
      double lowest = INFINITY;
      for (i64 storage : candidates_) {
        const State& state = state_[storage];
        if (state.pins > 0 || !can_leave(storage, now_)) continue;
        const double score =
            scores_.log_score(storage) -
            (state.next_reader == kNone ? kLogNoReader : log_distance_[state.next_reader - now_]);
        if (score < lowest - kTie || (score < lowest + kTie && storage < victim)) {
          lowest = score;
          victim = storage;
        }
      }
      if (victim == kNone) return;
      remove(victim);
    }
  }

  // The input that `output` can be written over, or kNone.
  i64 overwritten_by(i64 output, bool first_run) {
    if (graph_.overwrites[output] == kNone) return kNone;
    const i64 old = graph_.storage[graph_.overwrites[output]];
    const State& state = state_[old];
    const bool last_read = state.readers_done + first_run == std::ssize(storages_.readers[old]);
    const bool free_to_go = !graph_.is_source(old) && scores_.live(old) && state.pins == 1;
    return last_read && free_to_go && can_leave(old, now_ + first_run) ? old : kNone;
  }

  void execute(i64 op) {
    poll_interrupt(std::ssize(schedule_));
    if (std::ssize(schedule_) >= settings_.max_steps) throw TooLong{};
    i64 bytes = 0;
    for (i64 output : storages_.outputs[op]) {
      if (overwritten_by(output, op == now_) == kNone) bytes += storages_.size[output];
    }
    make_room(bytes);
    schedule_.push_back(op);
    for (i64 output : storages_.outputs[op]) {
      const i64 old = op == now_ ? kNone : overwritten_by(output, false);
      add(output);
      version_[output] = std::ssize(schedule_);
      if (old != kNone) remove(old);
    }
    for (i64 output : graph_.outputs[op]) version_[output] = version_[graph_.storage[output]];
  }

  // The operator that has to run again before `buffer` can be read, or kNone.
  i64 op_to_repeat(i64 buffer) const {
    const i64 storage = graph_.storage[buffer];
    if (!scores_.live(storage)) return graph_.producer[storage];
    return version_[buffer] == version_[storage] ? kNone : graph_.producer[buffer];
  }

  void run_with_inputs(i64 first_op) {
    struct Frame {
      i64 op;
      std::size_t inputs_ready = 0;
    };
    std::vector<Frame> stack;
    const auto begin = [&](i64 op) {
      for (i64 input : storages_.inputs[op]) ++state_[input].pins;
      stack.push_back({op});
    };
    for (begin(first_op); !stack.empty();) {
      const auto [op, ready] = stack.back();
      if (ready == graph_.inputs[op].size()) {
        execute(op);
        for (i64 input : storages_.inputs[op]) --state_[input].pins;
        stack.pop_back();
        continue;
      }
      const i64 input = graph_.inputs[op][ready];
      const bool skipped = op != now_ && graph_.changes(op, input);
      const i64 maker = skipped ? kNone : op_to_repeat(input);
      if (maker != kNone && now_ <= storages_.deadline[maker]) {
        begin(maker);
      } else {
        // Where a repeat is not allowed, the plan holds the old copy until this read.
        if (!skipped) add(graph_.storage[input]);
        ++stack.back().inputs_ready;
      }
    }
  }

  const Graph& graph_;
  const Settings& settings_;
  const Storages storages_;
  Scores scores_;
  std::vector<State> state_;
  std::vector<i64> version_;  // of a storage, or of the storage that a view was made from
  std::vector<std::vector<i64>> arriving_, expiring_;
  std::vector<double> log_distance_;
  std::vector<i64> candidates_, schedule_;
  i64 now_ = 0, in_use_ = 0;
};

}  // namespace

std::vector<i64> schedule_evictions(const Graph& graph, const Settings& settings) {
  try {
    return Pass(graph, settings).run();
  } catch (const TooLong&) {
    return {};
  }
}

}  // namespace planner::dtr
