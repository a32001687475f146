#include "verify/verifier.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <tuple>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"
#include "verify/order.hpp"
#include "verify/overlap.hpp"
#include "verify/transfers.hpp"

namespace planner {
namespace {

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
    on_host_ = sources_on_host(graph_, plan_);
    check_transfer_list(graph_, plan_, on_host_);
    if (graph_.ops() == 0) {
      check_spans();
    } else {
      check_schedule();
      check_sends();
      check_updates_go_back();
      check_finish();
      verdict_.stall_cost = stall_cost(graph_, plan_);
      verdict_.host_bytes = host_bytes(graph_, plan_);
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
    mark_fetched();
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
  }

  // What must be there at the finish outlasts even a fetch that is issued after the last step.
  void check_finish() {
    const auto survives = [&](i64 row) { return is_written(row, steps_) && end_[row] >= steps_; };
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      const bool lasts = graph_.is_source(b) && graph_.source_end(b) >= graph_.ops();
      if (!(graph_.keep[b] || lasts) || in_callers_memory(b) || on_host_[graph_.storage[b]])
        continue;
      const auto copies = copies_behind(b, steps_);
      const auto row = std::find_if(copies.rbegin(), copies.rend(), survives);
      need(row != copies.rend(), {"not-kept", b});
      end_[*row] = std::max(end_[*row], steps_ + 1);
    }
  }

  void check_first_runs() {
    runs_.assign(graph_.ops(), 0);
    first_run_.assign(graph_.ops(), kNone);
    i64 started = 0;
    for (i64 step = 0; step < steps_; ++step) {
      const i64 op = plan_.schedule[step];
      need(op >= 0 && op < graph_.ops(), {"unknown-op", kNone, step});
      need(op <= started || plan_.version > 1, {"out-of-order", kNone, step});
      if (runs_[op]++ == 0) first_run_[op] = step, ++started;
    }
    need(started == graph_.ops(), {"ops-left-out"});
    if (plan_.version > 1) check_order(graph_, first_run_);
  }

  // Each fetch takes the first placement that starts with it and that no other fetch has taken.
  void mark_fetched() {
    fetched_at_ = large_vector(rows_.size(), kNone);
    for (const Transfer& fetch : plan_.transfers) {
      if (!fetch.to_device) continue;
      const auto starting = std::ranges::equal_range(placements(fetch.buffer), fetch.start, {},
                                                     [&](i64 row) { return plan_.start[row]; });
      const auto row =
          std::ranges::partition_point(starting, [&](i64 r) { return fetched_at_[r] != kNone; });
      need(row != starting.end(), {"fetched-unplaced", fetch.buffer, fetch.start});
      need(fetch.end <= plan_.end[*row], {"freed-in-flight", fetch.buffer, fetch.start});
      fetched_at_[*row] = fetch.end;
    }
  }

  // Of a computed storage, a fetched copy cannot be the one that is sent: it would be its own
  // origin.
  void check_sends() const {
    for (const Transfer& send : plan_.transfers) {
      if (send.to_device) continue;
      const bool lives_there = on_host_[send.buffer];
      const auto serves = [&](i64 row) {
        return (lives_there || fetched_at_[row] == kNone) && is_written(row, send.start) &&
               send.end <= end_[row];
      };
      need(
          std::ranges::any_of(copies_behind(send.buffer, send.start) | std::views::reverse, serves),
          {"sent-unheld", send.buffer, send.start});
    }
  }

  // So the host is up to date whenever the device has no copy, and no fetch can be stale.
  void check_updates_go_back() const {
    if (plan_.on_host.size() == 0) return;
    std::vector<std::tuple<i64, i64, i64>> sends;  // source, start, end
    for (const auto& [b, to_device, start, end] : plan_.transfers) {
      if (!to_device && on_host_[b]) sends.emplace_back(b, start, end);
    }
    std::ranges::sort(sends);
    for (i64 op = 0; op < graph_.ops(); ++op) {
      for (i64 updated : graph_.updates[op]) {
        const i64 b = graph_.storage[updated], step = first_run_[op];
        if (!on_host_[b]) continue;
        const auto first = std::ranges::lower_bound(sends, std::tuple(b, kUnset, kUnset));
        const i64 dropped = plan_.end[copies_behind(b, step).back()];
        bool goes_back = false;
        for (auto send = first; send != sends.end() && std::get<0>(*send) == b; ++send) {
          const auto [source, start, end] = *send;
          need(step < start || end <= step, {"updated-in-flight", b, step});
          if ((goes_back = step < start && end <= dropped)) break;
        }
        need(goes_back, {"update-lost", b, step});
      }
    }
  }

  void check_one_copy_at_a_time(i64 source) const {
    i64 dropped = kUnset;
    for (i64 row : placements(source)) {
      need(fetched_at_[row] != kNone, {"placed-unfetched", source, plan_.start[row]});
      need(dropped <= plan_.start[row], {"two-copies", source, plan_.start[row]});
      dropped = plan_.end[row];
    }
  }

  void check_placement_counts() const {
    // The first step of the operators from each one on, and the last of those up to each.
    std::vector<i64> first_from(graph_.ops()), last_up_to(graph_.ops());
    std::inclusive_scan(first_run_.rbegin(), first_run_.rend(), first_from.rbegin(),
                        std::ranges::min);
    std::inclusive_scan(first_run_.begin(), first_run_.end(), last_up_to.begin(), std::ranges::max);
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (graph_.is_view(b)) continue;
      if (on_host_[b]) {
        check_one_copy_at_a_time(b);
        continue;
      }
      if (graph_.is_source(b)) {
        const i64 start = graph_.source_start(b), end = graph_.source_end(b);
        check_covers(b, start < graph_.ops() ? first_from[start] : steps_ - 1,
                     end < graph_.ops() ? last_up_to[end - 1] + 1 : steps_);
        continue;
      }
      const i64 op = graph_.producer[b];
      i64 previous = kNone, computed = 0;
      for (i64 row : placements(b)) {
        if (fetched_at_[row] != kNone) continue;
        const i64 step = plan_.start[row];
        need(previous < step && step < steps_ && plan_.schedule[step] == op,
             {"not-placed-per-run", b});
        previous = step;
        ++computed;
      }
      need(computed == runs_[op], {"not-placed-per-run", b});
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
    i64 newest = step;
    if (is_made_view(b)) newest = std::min(newest, last_run_[graph_.producer[b]]);
    const auto all = placements(storage);
    return {all.begin(),
            std::ranges::upper_bound(all, newest, {}, [&](i64 row) { return plan_.start[row]; })};
  }

  bool is_written(i64 row, i64 step) const {
    if (fetched_at_[row] != kNone) return fetched_at_[row] <= step;
    return plan_.start[row] < step || graph_.is_source(plan_.buffer[row]);
  }

  bool is_readable(i64 b, i64 step) const {
    const auto copies = copies_behind(b, step);
    for (auto row = copies.rbegin(); row != copies.rend() && latest_end_[*row] > step; ++row) {
      if (is_written(*row, step) && plan_.end[*row] > step) return true;
    }
    return false;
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
      if (repeat && graph_.changes(op, input)) continue;
      need(in_callers_memory(input) || is_readable(input, step), {"read-missing", input, step});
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
    const i64 offset = plan_.offset[copies_behind(output, step).back()];
    const auto copies = copies_behind(target, step);
    for (auto old = copies.rbegin(); old != copies.rend() && latest_end_[*old] > step; ++old) {
      const bool ends_here = is_written(*old, step) && plan_.end[*old] == step + 1;
      if (ends_here && plan_.offset[*old] == offset) end_[*old] = step;
    }
  }

  const Graph& graph_;
  const PlanView& plan_;
  const i64 steps_;
  std::vector<bool> on_host_;
  std::vector<i64> rows_, first_row_;
  std::vector<i64> end_;         // per placement, shortened where it is written over
  std::vector<i64> latest_end_;  // per placement, over it and the older ones of its buffer
  std::vector<i64> fetched_at_;  // per placement: the step before which it arrives, or kNone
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
