#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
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

enum Phase { kAwaitEarlier, kIssue, kAwaitAtOnce };

struct Flight {
  i64 row = kNone;  // the placement that it reads or fills
  i64 host_address = 0, command = kNone;
  Word seed = 0;  // of the value that it carries
  bool landed = false;
};

// A source that lives on the host.
struct HostSource {
  i64 address;
  Word there, latest;  // the seeds of the host's copy, and of the last update so far
  i64 row = kNone;     // its newest placement that a fetch has taken
};

class ScheduleWalk {
 public:
  ScheduleWalk(const Graph& graph, const PlanView& plan, bool real_copies)
      : graph_(graph),
        plan_(plan),
        real_copies_(real_copies),
        unplanned_(graph),
        external_address_(graph.buffers()),
        newest_(graph.buffers(), kNone),
        older_(plan.buffer.size()),
        fetch_into_(plan.buffer.size(), kNone),
        last_run_(graph.ops(), kUnset),
        flights_(plan.transfers.size()) {
    list_host_sources();
    std::vector<i64> starts, ends;
    i64 top = plan.peak_bytes;
    for (i64 b = 0; b < graph.buffers(); ++b) {
      if (!graph.is_source(b) || on_host_.contains(b)) continue;
      if (graph.external[b]) external_address_[b] = top -= round_up(graph.size[b], plan.alignment);
      sources_.push_back(b);
      starts.push_back(graph.source_start(b));
      ends.push_back(graph.source_end(b));
    }
    arrivals_ = order_by(starts);
    departures_ = order_by(ends);
  }

  Commands walk() {
    list_transfers();
    fill_host();
    const std::vector<i64> rows = order_by(plan_.start);
    auto row = rows.begin();
    const i64 steps = plan_.schedule.size();
    i64 unstarted = 0;  // the earliest operator that has not run
    for (step_ = 0;; ++step_) {
      poll_interrupt(step_);
      serve_link(false);
      for (; row != rows.end() && plan_.start[*row] <= step_; ++row) {
        const i64 b = plan_.buffer[*row];
        if (step_ == steps && !send_of_.contains(b) && !on_host_.contains(b)) continue;
        older_[*row] = std::exchange(newest_[b], *row);
      }
      serve_link(true);
      for (auto [phase, i] : std::exchange(after_fetches_, {})) serve(phase, i);
      if (step_ == steps) break;
      const i64 op = plan_.schedule[step_];
      if (op < 0 || op >= graph_.ops()) throw Failure{"unknown-op", kNone, step_};
      if (op > unstarted && plan_.version < 2) throw Failure{"needs-version-2", kNone, step_};
      const bool final_step = step_ == steps - 1;
      fill_sources(final_step ? graph_.ops() : op);
      run(op);
      while (unstarted < graph_.ops() && last_run_[unstarted] != kUnset) ++unstarted;
      check_sources(final_step ? kForever : std::min(unstarted, graph_.ops() - 1));
    }
    if (unstarted < graph_.ops()) throw Failure{"ops-left-out"};
    for (i64 b = 0; b < graph_.buffers(); ++b) {
      const i64 storage = graph_.storage[b];
      if (graph_.keep[b] && !on_host_.contains(storage)) check(find(b, unplanned_.last[storage]));
    }
    check_host();
    return std::move(commands_);
  }

 private:
  void emit(replay::Action action, const Value& value) {
    const Word size = graph_.size[value.storage];
    if (size == 0) return;
    commands_.push_back({action, Word(value.address), size, value.seed, value.storage, step_});
  }
  void fill(const Value& value) { emit(replay::kFill, value); }
  void check(const Value& value) { emit(replay::kCheck, value); }

  void list_host_sources() {
    for (i64 i = 0; i < plan_.on_host.size(); ++i) {
      const i64 b = plan_.on_host[i];
      if (plan_.version < 3) throw Failure{"needs-version-3", b};
      const Word seed = UnplannedRun::initial(b);
      if (!graph_.may_live_on_host(b) ||
          !on_host_.emplace(b, HostSource{host_top_, seed, seed}).second) {
        throw Failure{"not-for-host", b};
      }
      host_top_ += graph_.size[b];
    }
  }

  // Only the device fills and checks bytes, so the host's pass through the arena while it is idle.
  void copy_at_once(replay::Action action, const Value& value) {
    const Word command = commands_.size();
    emit(action, {value.storage, value.address, Word(on_host_.at(value.storage).address)});
    emit(replay::kAwait, {value.storage, value.address, command});
  }

  void fill_host() {
    std::unordered_set<i64> filled;
    for (i64 row = 0; row < plan_.buffer.size() && real_copies_; ++row) {
      const i64 b = plan_.buffer[row];
      if (!on_host_.contains(b) || !filled.insert(b).second) continue;
      const Value value{b, plan_.offset[row], UnplannedRun::initial(b)};
      fill(value);
      copy_at_once(replay::kSend, value);
    }
  }

  void check_host() {
    for (i64 row = 0; row < plan_.buffer.size(); ++row) {
      const i64 b = plan_.buffer[row];
      const auto source = on_host_.find(b);
      if (source == on_host_.end()) continue;
      if (fetch_into_[row] == kNone) throw Failure{"never-fetched", b, plan_.start[row]};
      if (source->second.there != unplanned_.last[b]) throw Failure{"lost-update", b};
      if (!real_copies_ || source->second.row != row) continue;
      const Value value{b, plan_.offset[row], unplanned_.last[b]};
      fill({b, value.address, ~value.seed});
      copy_at_once(replay::kFetch, value);
      check(value);
    }
  }

  void list_transfers() {
    for (i64 i = 0; const Transfer& t : plan_.transfers) {
      if (plan_.version < 2) throw Failure{"needs-version-2", t.buffer, t.start};
      const bool computed = !graph_.is_view(t.buffer) && !graph_.is_source(t.buffer);
      if (!(computed || on_host_.contains(t.buffer)) || t.start < 0 || t.start > t.end ||
          t.end > plan_.schedule.size() ||
          (computed && !t.to_device && !send_of_.emplace(t.buffer, i).second)) {
        throw Failure{"impossible-transfer", t.buffer, t.start};
      }
      due_.emplace_back(t.start, t.to_device, kIssue, i);
      due_.emplace_back(t.end, t.to_device, t.start < t.end ? kAwaitEarlier : kAwaitAtOnce, i++);
    }
    std::ranges::sort(due_);
  }

  // Issues and awaits what is due before this step, in one direction.
  void serve_link(bool to_device) {
    for (; next_due_ < due_.size(); ++next_due_) {
      const auto [step, direction, phase, i] = due_[next_due_];
      if (step != step_ || direction != to_device) break;
      // A source may be sent from the copy that arrives in this very instant.
      const Transfer& t = plan_.transfers[i];
      const bool waits = !to_device && on_host_.contains(t.buffer) && flights_[i].row == kNone &&
                         origin_of(t) == kNone;
      waits ? void(after_fetches_.emplace_back(phase, i)) : serve(phase, i);
    }
  }

  void serve(Phase phase, i64 index) {
    const Transfer& t = plan_.transfers[index];
    Flight& flight = flights_[index];
    if (phase == kIssue) t.to_device ? begin_fetch(t, index) : begin_send(t, flight);
    const Value value{t.buffer, plan_.offset[flight.row], flight.seed};
    const Value half_written{value.storage, value.address, ~value.seed};
    if (phase == kIssue) {
      t.to_device ? fill(half_written) : check(value);
      flight.command = std::ssize(commands_);
      if (!real_copies_) return;
      return emit(t.to_device ? replay::kFetch : replay::kSend,
                  {t.buffer, value.address, Word(flight.host_address)});
    }
    if (real_copies_) {
      emit(replay::kAwait, {t.buffer, value.address, Word(flight.command)});
    } else if (t.to_device) {
      check(half_written);
      fill(value);
    }
    check(value);
    flight.landed = true;
    if (!t.to_device && on_host_.contains(t.buffer)) on_host_.at(t.buffer).there = flight.seed;
  }

  i64 origin_of(const Transfer& send) const {
    i64 row = newest_[send.buffer];
    while (row != kNone && (plan_.end[row] < send.end || is_arriving(row))) row = older_[row];
    return row;
  }

  void begin_send(const Transfer& send, Flight& flight) {
    flight.row = origin_of(send);
    if (flight.row == kNone) throw Failure{"no-memory", send.buffer, step_};
    if (const auto source = on_host_.find(send.buffer); source != on_host_.end()) {
      flight.host_address = source->second.address;
      flight.seed = source->second.latest;
    } else {
      flight.host_address = std::exchange(host_top_, host_top_ + graph_.size[send.buffer]);
      flight.seed = unplanned_.last[send.buffer];
    }
  }

  void begin_fetch(const Transfer& fetch, i64 index) {
    const auto send = send_of_.find(fetch.buffer);
    const auto source = on_host_.find(fetch.buffer);
    if (source == on_host_.end() && (send == send_of_.end() || !flights_[send->second].landed)) {
      throw Failure{"not-on-host", fetch.buffer, step_};
    }
    Flight& flight = flights_[index];
    for (i64 row = newest_[fetch.buffer]; row != kNone && plan_.start[row] == step_;
         row = older_[row]) {
      if (fetch_into_[row] == kNone) flight.row = row;
    }
    if (flight.row == kNone || plan_.end[flight.row] < fetch.end) {
      throw Failure{"no-memory", fetch.buffer, step_};
    }
    fetch_into_[flight.row] = index;
    if (source == on_host_.end()) {
      flight.host_address = flights_[send->second].host_address;
      flight.seed = flights_[send->second].seed;
      return;
    }
    auto& [address, there, latest, row] = source->second;
    if (there != latest) throw Failure{"stale-copy", fetch.buffer, step_};
    if (row != kNone && plan_.end[row] > step_) throw Failure{"two-copies", fetch.buffer, step_};
    row = flight.row;
    flight.host_address = address;
    flight.seed = there;
  }

  bool is_arriving(i64 row) const {
    return fetch_into_[row] != kNone && !flights_[fetch_into_[row]].landed;
  }

  // The newest copy that is still held. A view that an operator made cannot move to a later one.
  Value find(i64 buffer, Word seed) {
    const i64 storage = graph_.storage[buffer], maker = graph_.producer[buffer];
    const i64 made_by = storage != buffer && maker != kNone ? last_run_[maker] : step_;
    if (graph_.external[storage] && made_by != kUnset) {
      return {storage, external_address_[storage], seed};
    }
    bool in_flight = false;
    for (i64* link = &newest_[storage]; *link != kNone;) {
      if (plan_.end[*link] <= std::min(step_, plan_.schedule.size() - 1)) {
        *link = older_[*link];
      } else if (plan_.start[*link] > made_by || is_arriving(*link)) {
        in_flight |= is_arriving(*link);
        link = &older_[*link];
      } else {
        return {storage, plan_.offset[*link], seed};
      }
    }
    throw Failure{in_flight ? "in-flight" : "no-memory", buffer, step_};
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
    // Random numbers come from one stream, and messages go in one sequence.
    if (!repeat && graph_.keeps_sequence(op) && std::exchange(last_in_sequence_, op) > op) {
      throw Failure{"out-of-sequence", kNone, step_};
    }
    const bool updating = !repeat || !graph_.repeat_skips_updates[op];
    read_.clear();
    i64 position = graph_.inputs.offsets[op];
    for (i64 input : graph_.inputs[op]) {
      const Word seed = unplanned_.read[position++];
      if (updating || !graph_.changes(op, input)) {
        check(read_.emplace_back(find(input, seed)));
      }
    }

    written_.clear();
    replaced_.clear();
    for (i64 output : graph_.outputs[op]) {
      if (graph_.is_view(output)) continue;
      const Value value = written_.emplace_back(find(output, unplanned_.written(op, output)));
      if (plan_.start[newest_[output]] != step_ || fetch_into_[newest_[output]] != kNone)
        throw Failure{"no-memory", output, step_};
      if (graph_.overwrites[output] == kNone) continue;
      const i64 old = graph_.storage[graph_.overwrites[output]];
      if (!graph_.is_source(old)) replaced_.emplace_back(old, value.address);
    }
    if (updating) {
      for (i64 updated : graph_.updates[op]) {
        const Value value = find(updated, unplanned_.written(op, graph_.storage[updated]));
        if (on_host_.contains(value.storage)) on_host_.at(value.storage).latest = value.seed;
        replaced_.emplace_back(written_.emplace_back(value).storage, value.address);
      }
    }

    // An operator that cannot be repeated, such as a collective, gives other bytes each time.
    if (repeat && !graph_.recomputable[op] && written_.empty())
      throw Failure{"ran-twice", kNone, step_};
    const Word redrawn = repeat && !graph_.recomputable[op] ? step_ : 0;
    for (const Value& value : written_) fill({value.storage, value.address, value.seed + redrawn});
    for (const Value& value : written_) check(value);
    // A real operator reads while it writes, so its inputs must outlast its outputs' arrival.
    if (!written_.empty()) {
      std::ranges::sort(replaced_);
      for (const Value& value : read_) {
        if (!std::ranges::binary_search(replaced_, std::pair(value.storage, value.address)))
          check(value);
      }
    }
    last_run_[op] = step_;
  }

  const Graph& graph_;
  const PlanView& plan_;
  const bool real_copies_;
  const UnplannedRun unplanned_;
  std::vector<i64> external_address_;
  std::vector<i64> newest_, older_;  // each storage's placements so far, as a linked list
  std::vector<i64> fetch_into_;      // per placement, the transfer that fills it, or kNone
  std::vector<i64> last_run_;
  std::vector<Flight> flights_;                        // per transfer
  std::vector<std::tuple<i64, i64, Phase, i64>> due_;  // step, direction, phase, transfer
  std::unordered_map<i64, i64> send_of_;               // per storage
  std::unordered_map<i64, HostSource> on_host_;
  std::vector<std::pair<Phase, i64>> after_fetches_;  // what is due of sends, but waits for those
  std::size_t next_due_ = 0;
  i64 host_top_ = 0, last_in_sequence_ = kNone;
  std::vector<i64> sources_, arrivals_, departures_;
  std::size_t arrived_ = 0, departed_ = 0;
  std::vector<Value> read_, written_;
  std::vector<std::pair<i64, i64>> replaced_;  // storages that this step writes over, and where
  i64 step_ = 0;
  Commands commands_;
};

}  // namespace

void program_schedule(const Graph& graph, const PlanView& plan, bool real_copies,
                      const CommandSink& sink) {
  Commands commands = ScheduleWalk(graph, plan, real_copies).walk();
  sink(commands);
}

}  // namespace planner
