#include "core/lifetimes.hpp"

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"

namespace planner {
namespace {

class CopyFinder {
 public:
  CopyFinder(const Graph& graph, Column schedule, Transfers transfers, Column on_host)
      : graph_(graph),
        schedule_(schedule),
        transfers_(transfers),
        on_host_(graph.buffers()),
        first_copy_(large_vector(graph.buffers() + 1)) {
    for (i64 i = 0; i < on_host.size(); ++i) {
      if (!graph.may_live_on_host(on_host[i])) {
        throw std::invalid_argument("a buffer is on the host that cannot live there");
      }
      on_host_[on_host[i]] = true;
    }
    std::vector<i64> runs(graph.ops());
    for (i64 step = 0; step < schedule.size(); ++step) {
      if (schedule[step] < 0 || schedule[step] >= graph.ops()) {
        throw std::invalid_argument("the schedule names an operator that the trace lacks");
      }
      ++runs[schedule[step]];
    }
    for (const Transfer& t : transfers) {
      if (graph.is_view(t.buffer) || stays_on_device(t.buffer) || t.start < 0 || t.end < t.start ||
          t.end > schedule.size()) {
        throw std::invalid_argument(
            "a transfer is of a view or a source on the device, or is outside the schedule");
      }
      first_copy_[t.buffer + 1] += t.to_device;
      if (t.to_device) finish_ = std::max(finish_, t.start + 1);
    }
    for (i64 b = 0; b < graph.buffers(); ++b) {
      const i64 count = !graph.is_placed(b)  ? 0
                        : graph.is_source(b) ? !on_host_[b]
                                             : runs[graph.producer[b]];
      first_copy_[b + 1] += first_copy_[b] + count;
    }
    const i64 count = first_copy_.back();
    copies_ = {large_vector(count), large_vector(count, kForever), large_vector(count, kUnset),
               large_vector(count, kNone)};
    for (i64 b = 0; b < graph.buffers(); ++b) {
      for (i64 copy = first_copy_[b]; copy < first_copy_[b + 1]; ++copy) copies_.buffer[copy] = b;
    }
  }

  Copies from_spans() {
    i64 finish = kUnset;
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (!graph_.external[b]) finish = std::max(finish, graph_.end[b]);
    }
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (graph_.external[graph_.storage[b]]) continue;
      const i64 copy = first_copy_[graph_.storage[b]];
      if (graph_.start[b] != kUnset) {
        copies_.start[copy] = std::min(copies_.start[copy], graph_.start[b]);
      }
      hold(copy, graph_.keep[b] ? finish : graph_.end[b]);
    }
    return std::move(copies_);
  }

  Copies from_schedule(Release release) {
    serving_.assign(graph_.buffers(), kNone);
    first_run_.assign(graph_.ops(), kNone);
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (stays_on_device(b) && graph_.is_placed(b)) serving_[b] = first_copy_[b];
    }
    next_copy_ = first_copy_;
    std::vector<bool> spoken_for(copies_.buffer.size());
    run_all();
    // The link must be done with a copy, and have held it for a step, before it is written over.
    for (auto [copy, until] : on_link_) {
      if (copies_.end[copy] <= until) spoken_for[copy] = true;
    }
    find_recorded_spans();
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (on_host_[graph_.storage[b]]) continue;
      if (graph_.is_source(b) && graph_.is_placed(b)) hold_source(b);
      const i64 copy = copy_serving(b);
      if (copy == kNone) continue;
      if (release == Release::kAsRecorded) hold(copy, std::min(graph_.end[b], graph_.ops()));
      if (graph_.keep[b]) hold(copy, finish_);
      if (graph_.keep[b] || graph_.is_source(b)) spoken_for[copy] = true;
    }
    settle_overwrites(spoken_for);
    return std::move(copies_);
  }

 private:
  bool stays_on_device(i64 buffer) const { return graph_.is_source(buffer) && !on_host_[buffer]; }

  void hold(i64 copy, i64 end) { copies_.end[copy] = std::max(copies_.end[copy], end); }

  // A view that an operator made stays on the copy it was made from; any other follows the newest.
  i64 copy_serving(i64 buffer) const {
    return serving_[graph_.producer[buffer] != kNone ? buffer : graph_.storage[buffer]];
  }

  void run_all() {
    std::vector<std::tuple<i64, bool, bool, std::size_t>> events;  // step, fetch, its end, transfer
    for (std::size_t i = 0; i < transfers_.size(); ++i) {
      events.emplace_back(transfers_[i].start, transfers_[i].to_device, false, i);
      if (transfers_[i].to_device) events.emplace_back(transfers_[i].end, true, true, i);
    }
    std::ranges::sort(events);
    std::vector<i64> fetched(transfers_.size());
    auto event = events.begin();
    for (i64 step = 0; step <= schedule_.size(); ++step) {
      poll_interrupt(step);
      for (; event != events.end() && std::get<0>(*event) == step; ++event) {
        const auto [at, fetch, arrives, i] = *event;
        const Transfer& t = transfers_[i];
        if (arrives) {
          serving_[t.buffer] = fetched[i];
        } else if (fetch) {
          copies_.start[fetched[i] = next_copy_[t.buffer]++] = step;
          hold_for_link(fetched[i], std::max(t.end, step + 1));
        } else if (serving_[t.buffer] != kNone) {
          hold_for_link(serving_[t.buffer], t.end);
        }
      }
      if (step < schedule_.size()) run(step);
    }
  }

  void hold_for_link(i64 copy, i64 until) {
    hold(copy, until);
    on_link_.emplace_back(copy, until);
  }

  // In whatever order they run: the first step of operators from each on, and the last up to each.
  void find_recorded_spans() {
    first_from_ = last_up_to_ = first_run_;
    for (i64 op = 1; op < graph_.ops(); ++op) {
      const i64 mirrored = graph_.ops() - 1 - op;
      last_up_to_[op] = std::max(last_up_to_[op], last_up_to_[op - 1]);
      first_from_[mirrored] = std::min(first_from_[mirrored], first_from_[mirrored + 1]);
    }
  }

  void run(i64 step) {
    const i64 op = schedule_[step];
    if (first_run_[op] == kNone) first_run_[op] = step;
    const bool repeat = first_run_[op] != step;
    for (i64 input : graph_.inputs[op]) {
      if (repeat && graph_.changes(op, input)) continue;
      if (const i64 copy = copy_serving(input); copy != kNone) hold(copy, step + 1);
    }
    for (i64 output : graph_.outputs[op]) {
      if (graph_.is_view(output)) continue;
      const i64 copy = next_copy_[output]++;
      serving_[output] = copy;
      copies_.start[copy] = step;
      hold(copy, step + 1);
      const i64 target = graph_.overwrites[output];
      if (target != kNone) copies_.written_over[copy] = copy_serving(target);
    }
    for (i64 output : graph_.outputs[op]) {
      if (graph_.is_view(output)) serving_[output] = serving_[graph_.storage[output]];
    }
  }

  void hold_source(i64 source) {
    const i64 copy = first_copy_[source], steps = schedule_.size();
    const i64 start = graph_.source_start(source), end = graph_.source_end(source);
    copies_.start[copy] = start < graph_.ops() ? first_from_[start] : steps - 1;
    hold(copy, end < graph_.ops() ? last_up_to_[end - 1] + 1 : finish_);
  }

  // An output takes its input's bytes only if nothing needs them later, and only one output can.
  void settle_overwrites(std::vector<bool>& spoken_for) {
    for (i64 copy = 0; copy < std::ssize(copies_.buffer); ++copy) {
      i64& old = copies_.written_over[copy];
      if (old == kNone) continue;
      if (on_host_[copies_.buffer[old]]) spoken_for[old] = true;
      const bool ends_here = copies_.end[old] == copies_.start[copy] + 1;
      if (spoken_for[old] || !ends_here) {
        // Two empty buffers may get one offset by chance, which must not read as an overwrite.
        if (ends_here && graph_.size[copies_.buffer[old]] == 0) ++copies_.end[old];
        old = kNone;
      } else {
        spoken_for[old] = true;
      }
    }
  }

  const Graph& graph_;
  Column schedule_;
  Transfers transfers_;
  std::vector<bool> on_host_;
  i64 finish_ = schedule_.size();  // one more, if something is fetched after the last step
  std::vector<i64> first_copy_, next_copy_, serving_, first_run_, first_from_, last_up_to_;
  std::vector<std::pair<i64, i64>> on_link_;  // copies that a transfer holds, and until when
  Copies copies_;
};

}  // namespace

Copies find_copies(const Graph& graph, Column schedule, Release release, Transfers transfers,
                   Column on_host) {
  CopyFinder finder(graph, schedule, transfers, on_host);
  return graph.ops() ? finder.from_schedule(release) : finder.from_spans();
}

i64 peak_bytes(const Graph& graph, const Copies& copies, i64 unit) {
  std::vector<i64> end = copies.end, size(copies.buffer.size());
  for (std::size_t copy = 0; copy < size.size(); ++copy) {
    size[copy] = round_up(graph.size[copies.buffer[copy]], unit);
    if (copies.written_over[copy] != kNone) --end[copies.written_over[copy]];
  }
  return peak_load(copies.start, end, size);
}

i64 peak_load(Column start, Column end, Column size) {
  const std::vector<i64> deaths = order_by(end);
  auto death = deaths.begin();
  i64 load = 0, peak = 0;
  for (i64 born : order_by(start)) {
    for (; death != deaths.end() && end[*death] <= start[born]; ++death) load -= size[*death];
    load += size[born];
    peak = std::max(peak, load);
  }
  return peak;
}

}  // namespace planner
