// The timeline and the link's queues against a list of steps that is measured afresh.
#include "recompute/timeline.cpp"

#include "check.hpp"
#include "joint/link.cpp"
#include "recompute/random.hpp"
#include "recompute/storage_graph.cpp"

using namespace planner;

namespace {

constexpr int kOps = 150;

// Operator i makes buffer i from earlier ones: afresh, in place, or as a view.
struct Program {
  explicit Program(Random& random) {
    for (i64 op = 0; op < kOps; ++op) {
      const i64 input = op ? op - 1 - random.below(std::min<i64>(op, 10)) : kNone;
      const bool views = op && random.chance(0.2), in_place = op && !views && random.chance(0.2);
      if (op) inputs.push_back(input);
      if (op && !views && random.chance(0.6)) inputs.push_back(random.below(op));
      first_input.push_back(std::ssize(inputs));
      storage.push_back(views ? storage[input] : op);
      size.push_back(views ? 0 : in_place ? size[storage[input]] : 1 + random.below(100));
      overwrites.push_back(in_place ? input : kNone);
      cost.push_back(1 + random.below(50));
    }
    std::iota(index.begin(), index.end(), 0);
  }

  Graph graph() const {
    const auto all = [](const i64& value) { return Column(&value, kOps, 0); };
    static constexpr i64 kNo = 0, kYes = 1;
    return {size,
            all(kUnset),
            all(kUnset),
            storage,
            index,
            overwrites,
            all(kNone),
            all(kYes),
            all(kNo),
            all(kNo),
            {first_input.data(), inputs.data()},
            {index.data(), index.data()},
            {none.data(), none.data()},
            cost,
            all(kYes),
            all(kNo),
            all(kNo)};
  }

  std::vector<i64> size, storage, overwrites, cost, inputs, first_input{0};
  std::vector<i64> index = std::vector<i64>(kOps + 1), none = index;
};

struct Step {
  int op, run;
};
using Steps = std::vector<Step>;

std::vector<int> ops_of(const Steps& steps) {
  std::vector<int> ops;
  for (const Step& step : steps) ops.push_back(step.op);
  return ops;
}

bool reads(const StorageGraph& model, int op, int storage) {
  return std::ranges::count(model.reads(op), storage, &StorageGraph::Read::storage);
}

// The step that next reads the copy which is newest after step `at`, or kNone.
int next_reader(const StorageGraph& model, const Steps& steps, int at, int storage) {
  for (int step = at + 1; step < std::ssize(steps); ++step) {
    if (reads(model, steps[step].op, storage)) return step;
    if (std::ranges::count(model.writes(steps[step].op), storage)) break;
  }
  return kNone;
}

i64 peak_of(const StorageGraph& model, const Steps& steps) {
  i64 held = 0, peak = 0;
  for (int step = 0; step < std::ssize(steps); ++step) {
    const int op = steps[step].op;
    std::vector<std::pair<int, bool>> used;
    for (const auto& read : model.reads(op)) used.emplace_back(read.storage, read.overwrites);
    for (int storage : model.writes(op)) used.emplace_back(storage, false);
    used.erase(std::unique(used.begin(), used.end()), used.end());
    i64 freed = 0, shared = 0;
    for (auto [storage, overwritten] : used) {
      if (next_reader(model, steps, step, storage) != kNone) continue;
      freed += model.storages[storage].size;
      shared += overwritten * model.storages[storage].size;
    }
    held += model.ops[op].made;
    peak = std::max(peak, held - shared);
    held -= freed;
  }
  return peak;
}

i64 repeat_cost(const StorageGraph& model, const Steps& steps) {
  i64 cost = 0;
  for (i64 op : model.with_views(ops_of(steps))) cost += model.ops[op].cost;
  for (int op = 0; op < kOps; ++op) cost -= model.ops[op].cost;
  return cost;
}

// Each queue, one copy after another.
double stall_of(const StorageGraph& model, const LinkTerms& terms, const Steps& steps) {
  std::vector<double> clock{0};
  for (const Step& step : steps) {
    clock.push_back(clock.back() + (step.op < kOps ? model.ops[step.op].cost : 0));
  }
  std::vector<std::tuple<int, int, double, double>> queues[2];  // place, storage, issued, due
  std::vector<int> written(model.storages.size());
  for (int step = 0; step < std::ssize(steps); ++step) {
    const int op = steps[step].op;
    if (model.is_send(op)) {
      const int storage = model.reads(op)[0].storage;
      queues[0].emplace_back(written[storage], storage, clock[written[storage] + 1], clock[step]);
    } else if (model.is_fetch(op)) {
      const int storage = model.writes(op)[0];
      const int reader = std::max(next_reader(model, steps, step, storage), step);
      const bool too_soon = clock[reader] == clock[step] &&
                            std::ranges::any_of(model.reads(steps[reader].op), [&](auto read) {
                              return read.storage == storage && read.overwrites;
                            });
      queues[1].emplace_back(reader, storage, clock[step] + too_soon * kProhibitiveStall,
                             clock[reader]);
    }
    for (int storage : model.writes(op)) written[storage] = step;
  }
  double stall = 0;
  for (auto& queue : queues) {
    std::ranges::sort(queue);
    double busy_until = 0;
    for (auto [place, storage, issued, due] : queue) {
      busy_until = std::max(busy_until, issued) + terms.duration(storage);
      stall += std::max(busy_until - due, 0.0);
      busy_until = std::min(busy_until, due);
    }
  }
  return stall;
}

// Whether each step comes after what it reads, each repeat after its first run, and no storage is
// sent twice.
bool is_valid(const Graph& graph, const StorageGraph& model, const Steps& steps) {
  std::vector<bool> ran(model.ops.size());
  for (const auto [op, run] : steps) {
    if (op < kOps) {
      for (i64 input : graph.inputs[op]) {
        if (!ran[input]) return false;
      }
      if (ran[op] == (run == op)) return false;
    } else if (op > kOps) {
      const int maker = model.storages[model.reads(op)[0].storage].producer;
      if (!ran[maker] || (model.is_send(op) && ran[op])) return false;
    }
    ran[op] = true;
  }
  return true;
}

}  // namespace

int main() {
  i64 made[3] = {}, stalled = 0;
  for (current_seed = 0; current_seed < 4; ++current_seed) {
    Random random(current_seed);
    const Program program(random);
    const Graph graph = program.graph();
    StorageGraph model(graph, 1);
    model.may_reorder = true;
    for (int s = 0; s < kOps; s += 5) {
      if (!graph.is_view(s)) model.allow_transfer(s);
    }
    const LinkTerms terms{program.size, 4};
    Timeline timeline(model, model.recorded_steps());
    Link link(model, terms, timeline);
    Steps steps;
    for (int op = 0; op <= kOps; ++op) steps.push_back({op, op});

    for (int trials = 400; trials--;) {
      Steps trial = steps;
      for (int edits = 1 + random.below(6); edits--;) {
        enum { kInsert, kErase, kMove };
        const int kind = random.below(3), from = random.below(trial.size() - 1);
        Step step = trial[from];
        if (kind == kInsert) step = {random.below(model.ops.size()), kNone};
        if (kind == kInsert ? model.writes(step.op).empty()
                            : kind == kErase && step.run == step.op && step.op < kOps)
          continue;
        Steps next = trial;
        if (kind != kInsert) next.erase(next.begin() + from);
        const int to = std::clamp<int>(from + random.below(21) - 10, 0, next.size() - 1);
        const int before = next[to].run;
        if (kind != kErase) next.insert(next.begin() + to, step);
        if (!is_valid(graph, model, next)) continue;
        if (kind == kInsert) next[to].run = timeline.insert(step.op, before);
        if (kind == kErase) timeline.erase(step.run);
        if (kind == kMove) timeline.move(step.run, before);
        trial = next;
        ++made[kind];
      }

      const std::vector<int> touched = timeline.touched();
      for (int storage : touched) link.update(storage);
      CHECK(timeline.cost_change() == repeat_cost(model, trial) - repeat_cost(model, steps));
      std::vector<i64> peaks;
      for (const auto& window : timeline.windows()) peaks.push_back(window.peak());
      timeline.measure([&](int window, i64, i64 peak) { peaks[window] = peak; });
      CHECK(std::ranges::max(peaks) == peak_of(model, trial));
      if (random.chance(0.5)) {
        timeline.commit();
        link.set_clocks();
        steps = trial;
      } else {
        timeline.roll_back();
        for (int storage : touched) link.update(storage);
      }
      CHECK(timeline.steps() == ops_of(steps));
      CHECK(timeline.peak() == peak_of(model, steps));
      CHECK(timeline.cost() == repeat_cost(model, steps));
      CHECK(link.stall() == stall_of(model, terms, steps));
      stalled += link.stall() > 0;
    }
  }
  CHECK(std::ranges::min(made) > 100 && stalled > 100);
}
