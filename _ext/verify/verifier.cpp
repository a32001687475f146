#include "verify/verifier.hpp"

#include <algorithm>
#include <numeric>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"
#include "verify/overlap.hpp"

namespace planner {
namespace {

void need(bool holds, const Fault& fault) {
  if (!holds) throw fault;
}

class Verifier {
 public:
  Verifier(const Graph& graph, const PlanView& plan)
      : graph_(graph), plan_(plan), steps_(plan.schedule.size()) {}

  Verdict run() {
    i64 external_bytes = 0, arena = plan_.peak_bytes;
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (!graph_.external[b]) continue;
      external_bytes += graph_.size[b];
      arena -= round_up(graph_.size[b], plan_.alignment);
    }
    need(arena >= 0, {"external-left-out"});
    check_addresses(arena);
    group_by_buffer();
    if (graph_.ops() == 0) {
      check_spans();
    } else {
      check_schedule();
    }
    verdict_.live_bytes = external_bytes + check_disjoint(graph_, plan_, end_);
    return verdict_;
  }

 private:
  void check_addresses(i64 arena) const {
    for (i64 row = 0; row < plan_.buffer.size(); ++row) {
      const i64 b = plan_.buffer[row], offset = plan_.offset[row], at = plan_.start[row];
      need(graph_.is_placed(b), {"takes-no-placement", b, at});
      need(at < plan_.end[row], {"empty-lifetime", b, at});
      need(offset >= 0, {"below-arena", b, at});
      need(offset <= arena - round_up(graph_.size[b], plan_.alignment), {"past-arena", b, at});
      need(offset % plan_.alignment == 0 && offset % graph_.alignment[b] == 0,
           {"unaligned", b, at});
      need(graph_.offset[b] == kNone || graph_.offset[b] == offset, {"left-fixed-offset", b, at});
    }
  }

  void group_by_buffer() {
    rows_ = order_by(plan_.buffer, plan_.start);
    first_row_ = large_vector(graph_.buffers() + 1);
    end_ = large_vector(rows_.size());
    for (i64 row = 0; row < std::ssize(rows_); ++row) {
      ++first_row_[plan_.buffer[row] + 1];
      end_[row] = plan_.end[row];
    }
    std::partial_sum(first_row_.begin(), first_row_.end(), first_row_.begin());
  }

  // A storage's placements, oldest first.
  std::span<const i64> placements(i64 storage) const {
    return std::span(rows_).subspan(first_row_[storage],
                                    first_row_[storage + 1] - first_row_[storage]);
  }

  void check_covers(i64 storage, i64 start, i64 end) const {
    if (graph_.external[storage]) return;
    need(placements(storage).size() == 1, {"not-placed-once", storage});
    const i64 row = placements(storage)[0];
    need(plan_.start[row] <= start, {"not-held", storage, start});
    need(end <= plan_.end[row], {"not-held", storage, plan_.end[row]});
  }

  void check_spans() const {
    need(steps_ == 0, {"schedule-without-ops"});
    i64 finish = kUnset;
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (!graph_.external[b]) finish = std::max(finish, graph_.end[b]);
    }
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      const i64 start = graph_.start[b] == kUnset ? kForever : graph_.start[b];
      check_covers(graph_.storage[b], start, graph_.keep[b] ? finish : graph_.end[b]);
    }
  }

  void check_schedule() {
    check_first_runs();
    check_placement_counts();
    latest_end_.resize(rows_.size());
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      i64 latest = kUnset;
      for (i64 row : placements(b)) latest_end_[row] = latest = std::max(latest, plan_.end[row]);
    }
    last_run_.assign(graph_.ops(), kUnset);
    updated_at_.assign(graph_.buffers(), kNone);
    for (i64 step = 0; step < steps_; ++step) {
      poll_interrupt(step);
      check_step(step);
    }
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (!graph_.keep[b]) continue;
      const auto survives = [&](i64 row) { return end_[row] >= steps_; };
      need(in_callers_memory(b) || std::ranges::any_of(copies_behind(b, steps_), survives),
           {"not-kept", b});
    }
  }

  void check_first_runs() {
    runs_.assign(graph_.ops(), 0);
    for (i64 step = 0; step < steps_; ++step) {
      const i64 op = plan_.schedule[step];
      need(op >= 0 && op < graph_.ops(), {"unknown-op", kNone, step});
      need(op <= std::ssize(first_run_), {"out-of-order", kNone, step});
      if (runs_[op]++ == 0) first_run_.push_back(step);
    }
    need(std::ssize(first_run_) == graph_.ops(), {"ops-left-out"});
  }

  void check_placement_counts() const {
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (graph_.is_view(b)) continue;
      if (graph_.is_source(b)) {
        const i64 start = graph_.source_start(b), end = graph_.source_end(b);
        check_covers(b, start < graph_.ops() ? first_run_[start] : steps_ - 1,
                     end < graph_.ops() ? first_run_[end - 1] + 1 : steps_);
        continue;
      }
      const i64 op = graph_.producer[b];
      need(std::ssize(placements(b)) == runs_[op], {"not-placed-per-run", b});
      i64 previous = kNone;
      for (i64 row : placements(b)) {
        const i64 step = plan_.start[row];
        need(previous < step && step < steps_ && plan_.schedule[step] == op,
             {"not-placed-per-run", b});
        previous = step;
      }
    }
  }

  bool is_made_view(i64 b) const { return graph_.is_view(b) && graph_.producer[b] != kNone; }

  bool in_callers_memory(i64 b) const {
    return graph_.external[graph_.storage[b]] &&
           (!is_made_view(b) || last_run_[graph_.producer[b]] != kUnset);
  }

  // The placements old enough to serve a read of `b` at `step`, whether still held or not.
  std::span<const i64> copies_behind(i64 b, i64 step) const {
    const i64 storage = graph_.storage[b];
    i64 newest = graph_.is_source(storage) ? step : step - 1;
    if (is_made_view(b)) newest = std::min(newest, last_run_[graph_.producer[b]]);
    const auto all = placements(storage);
    return {all.begin(),
            std::ranges::upper_bound(all, newest, {}, [&](i64 row) { return plan_.start[row]; })};
  }

  void check_step(i64 step) {
    const i64 op = plan_.schedule[step];
    const bool repeat = step != first_run_[op];
    if (repeat) {
      need(graph_.repeatable(op), {"repeats-run-once", kNone, step});
      need(graph_.cost[op] <= kForever - verdict_.recompute_cost, {"cost-overflow", kNone, step});
      verdict_.recompute_cost += graph_.cost[op];
      ++verdict_.recomputed_ops;
    }
    for (i64 input : graph_.inputs[op]) {
      if (repeat && std::ranges::count(graph_.updates[op], input)) continue;
      const auto copies = copies_behind(input, step);
      need(in_callers_memory(input) || (!copies.empty() && latest_end_[copies.back()] > step),
           {"read-missing", input, step});
      need(updated_at_[graph_.storage[input]] < first_run_[op], {"read-changed", input, step});
    }
    if (!repeat) {
      for (i64 updated : graph_.updates[op]) updated_at_[graph_.storage[updated]] = step;
    }
    for (i64 output : graph_.outputs[op]) {
      if (graph_.overwrites[output] != kNone) allow_in_place(output, step);
    }
    last_run_[op] = step;
  }

  // An input that ends here may share its exact bytes with the output that overwrites it.
  void allow_in_place(i64 output, i64 step) {
    const i64 target = graph_.overwrites[output];
    if (graph_.is_source(graph_.storage[target])) return;
    const i64 offset = plan_.offset[copies_behind(output, step + 1).back()];
    const auto copies = copies_behind(target, step);
    for (auto old = copies.rbegin(); old != copies.rend() && latest_end_[*old] > step; ++old) {
      if (plan_.end[*old] == step + 1 && plan_.offset[*old] == offset) end_[*old] = step;
    }
  }

  const Graph& graph_;
  const PlanView& plan_;
  const i64 steps_;
  std::vector<i64> rows_, first_row_;
  std::vector<i64> end_;         // per placement, shortened where it is written over
  std::vector<i64> latest_end_;  // per placement, over it and the older ones of its buffer
  std::vector<i64> runs_, first_run_, last_run_, updated_at_;
  Verdict verdict_;
};

}  // namespace

Verdict verify(const Graph& graph, const PlanView& plan) {
  try {
    return Verifier(graph, plan).run();
  } catch (const Fault& fault) {
    return {fault};
  }
}

}  // namespace planner
