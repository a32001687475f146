#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"
#include "core/sorting.hpp"
#include "replay/program.hpp"

namespace planner {
namespace {

using replay::Word;

// The seed of every value in a run with no plan. One number stands for each buffer's bytes.
struct UnplannedRun {
  explicit UnplannedRun(const Graph& graph) : last(graph.buffers()) {
    for (i64 b = 0; b < graph.buffers(); ++b) last[b] = initial(b);
    for (i64 op = 0; op < graph.ops(); ++op) {
      Word hash = op;
      for (i64 input : graph.inputs[op]) {
        read.push_back(last[graph.storage[input]]);
        hash = combine(hash, read.back());
      }
      hashes.push_back(hash);
      for (i64 output : graph.outputs[op]) last[output] = written(op, output);
      for (i64 updated : graph.updates[op]) {
        last[graph.storage[updated]] = written(op, graph.storage[updated]);
      }
    }
  }

  static Word initial(i64 source) { return combine(0, source); }
  Word written(i64 op, i64 storage) const { return combine(hashes[op], storage); }

  std::vector<Word> read;    // parallel to the operators' inputs
  std::vector<Word> hashes;  // per operator, of all that it read
  std::vector<Word> last;    // per storage, at the finish
};

struct Value {
  i64 storage, address;
  Word seed;
};

class ScheduleWalk {
 public:
  ScheduleWalk(const Graph& graph, const PlanView& plan)
      : graph_(graph),
        plan_(plan),
        unplanned_(graph),
        external_address_(graph.buffers()),
        newest_(graph.buffers(), kNone),
        older_(plan.buffer.size()),
        last_run_(graph.ops(), kUnset) {
    std::vector<i64> starts, ends;
    i64 top = plan.peak_bytes;
    for (i64 b = 0; b < graph.buffers(); ++b) {
      if (!graph.is_source(b)) continue;
      if (graph.external[b]) external_address_[b] = top -= round_up(graph.size[b], plan.alignment);
      sources_.push_back(b);
      starts.push_back(graph.source_start(b));
      ends.push_back(graph.source_end(b));
    }
    arrivals_ = order_by(starts);
    departures_ = order_by(ends);
  }

  Commands walk() {
    const std::vector<i64> rows = order_by(plan_.start);
    auto row = rows.begin();
    const i64 steps = plan_.schedule.size();
    i64 reached = 0;
    for (step_ = 0; step_ < steps; ++step_) {
      poll_interrupt(step_);
      for (; row != rows.end() && plan_.start[*row] <= step_; ++row) {
        older_[*row] = std::exchange(newest_[plan_.buffer[*row]], *row);
      }
      const i64 op = plan_.schedule[step_];
      if (op < 0 || op >= graph_.ops()) throw Loss{"unknown-op", kNone, step_};
      reached = std::max(reached, op + 1);
      const bool final_step = step_ == steps - 1;
      fill_sources(final_step ? graph_.ops() : op);
      run(op);
      check_sources(final_step ? kForever : std::min(reached, graph_.ops() - 1));
    }
    if (std::ranges::count(last_run_, kUnset)) throw Loss{"ops-left-out"};
    step_ = steps - 1;
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      if (graph_.keep[b]) check(find(b, unplanned_.last[graph_.storage[b]]));
    }
    return std::move(commands_);
  }

 private:
  void emit(bool fills, const Value& value) {
    const Word size = graph_.size[value.storage];
    if (size == 0) return;
    commands_.push_back({fills, Word(value.address), size, value.seed, value.storage, step_});
  }
  void fill(const Value& value) { emit(true, value); }
  void check(const Value& value) { emit(false, value); }

  // The newest copy that is still held. A view that an operator made cannot move to a later one.
  Value find(i64 buffer, Word seed) {
    const i64 storage = graph_.storage[buffer], maker = graph_.producer[buffer];
    const i64 made_by = storage != buffer && maker != kNone ? last_run_[maker] : step_;
    if (graph_.external[storage] && made_by != kUnset) {
      return {storage, external_address_[storage], seed};
    }
    for (i64* link = &newest_[storage]; *link != kNone;) {
      if (plan_.end[*link] <= step_) {
        *link = older_[*link];
      } else if (plan_.start[*link] > made_by) {
        link = &older_[*link];
      } else {
        return {storage, plan_.offset[*link], seed};
      }
    }
    throw Loss{"no-memory", buffer, step_};
  }

  void fill_sources(i64 op) {
    for (; arrived_ < arrivals_.size(); ++arrived_) {
      const i64 source = sources_[arrivals_[arrived_]];
      if (graph_.source_start(source) > op) break;
      fill(find(source, UnplannedRun::initial(source)));
    }
  }

  void check_sources(i64 ops_done) {
    for (; departed_ < departures_.size(); ++departed_) {
      const i64 source = sources_[departures_[departed_]];
      if (graph_.source_end(source) > ops_done) break;
      check(find(source, unplanned_.last[source]));
    }
  }

  void run(i64 op) {
    const bool repeat = last_run_[op] != kUnset;
    const bool updating = !repeat || !graph_.repeat_skips_updates[op];
    read_.clear();
    i64 position = graph_.inputs.offsets[op];
    for (i64 input : graph_.inputs[op]) {
      const Word seed = unplanned_.read[position++];
      if (updating || !std::ranges::count(graph_.updates[op], input)) {
        check(read_.emplace_back(find(input, seed)));
      }
    }

    written_.clear();
    for (i64 output : graph_.outputs[op]) {
      if (graph_.is_view(output)) continue;
      const Value value = written_.emplace_back(find(output, unplanned_.written(op, output)));
      if (plan_.start[newest_[output]] != step_) throw Loss{"no-memory", output, step_};
      if (graph_.overwrites[output] == kNone) continue;
      const i64 old = graph_.storage[graph_.overwrites[output]];
      if (!graph_.is_source(old)) forget_reads_of(old, value.address);
    }
    if (updating) {
      for (i64 updated : graph_.updates[op]) {
        const Value value = find(updated, unplanned_.written(op, graph_.storage[updated]));
        forget_reads_of(written_.emplace_back(value).storage, value.address);
      }
    }

    // An operator that cannot be repeated, such as a random one, gives other bytes each time.
    const Word redrawn = repeat && !graph_.recomputable[op] ? step_ : 0;
    for (const Value& value : written_) fill({value.storage, value.address, value.seed + redrawn});
    for (const Value& value : written_) check(value);
    // A real operator reads while it writes, so its inputs must outlast its outputs' arrival.
    if (!written_.empty()) {
      for (const Value& value : read_) check(value);
    }
    last_run_[op] = step_;
  }

  void forget_reads_of(i64 storage, i64 address) {
    std::erase_if(
        read_, [&](const Value& old) { return old.storage == storage && old.address == address; });
  }

  const Graph& graph_;
  const PlanView& plan_;
  const UnplannedRun unplanned_;
  std::vector<i64> external_address_;
  std::vector<i64> newest_, older_;  // each storage's placements so far, as a linked list
  std::vector<i64> last_run_;
  std::vector<i64> sources_, arrivals_, departures_;
  std::size_t arrived_ = 0, departed_ = 0;
  std::vector<Value> read_, written_;
  i64 step_ = 0;
  Commands commands_;
};

}  // namespace

void program_schedule(const Graph& graph, const PlanView& plan, const CommandSink& sink) {
  Commands commands = ScheduleWalk(graph, plan).walk();
  sink(commands);
}

}  // namespace planner
