// Shifts against the rule that no run of an operator follows an update of what it reads.
#include "joint/shifter.cpp"

#include "check.hpp"
#include "joint/precedence.cpp"
#include "recompute/pressure.cpp"
#include "recompute/storage_graph.cpp"
#include "recompute/timeline.cpp"

using namespace planner;

// Operator 0 makes buffer 1 from the weight, buffer 0. Operator 1 updates the weight, and the
// others only stand in the way.
int main() {
  constexpr int kOps = 6;
  constexpr i64 kNo = 0, kYes = 1;
  const auto buffers = [](const i64& value) { return Column(&value, 2, 0); };
  const auto ops = [](const i64& value) { return Column(&value, kOps, 0); };
  const std::vector<i64> storage{0, 1}, producer{kNone, 0}, weight{0, 0}, made{1};
  const std::vector<i64> inputs{0, 1, 2, 2, 2, 2, 2}, outputs{0, 1, 1, 1, 1, 1, 1},
      updates{0, 0, 1, 1, 1, 1, 1};
  const Graph graph{buffers(kYes),
                    buffers(kUnset),
                    buffers(kUnset),
                    storage,
                    producer,
                    buffers(kNone),
                    buffers(kNone),
                    buffers(kYes),
                    buffers(kNo),
                    buffers(kNo),
                    {inputs.data(), weight.data()},
                    {outputs.data(), made.data()},
                    {updates.data(), weight.data()},
                    ops(kYes),
                    ops(kYes),
                    ops(kNo),
                    ops(kNo)};
  StorageGraph model(graph, 1);
  model.may_reorder = true;
  const Precedence precedence(graph, model);
  int shifts = 0;
  for (current_seed = 0; current_seed < 100; ++current_seed) {
    Random random(current_seed);
    Timeline timeline(model, {0, 2, 0, 3, 0, 4, 1, 5, kOps});
    Pressure pressure(timeline, 0, 1, 1, {});
    pressure.adapt({});
    Shifter shifter(model, precedence, timeline, pressure, random);
    for (int draws = 50; draws--;) {
      const int run = random.chance(0.3) ? timeline.repeats()[random.below(2)] : random.below(kOps);
      if (!shifter.shift(run, random.chance(0.5), random.below(3))) continue;
      timeline.cost_change();
      pressure.penalty_change();
      timeline.commit();
      ++shifts;
      for (int repeat : timeline.repeats())
        CHECK(timeline.precedes(0, repeat) && timeline.precedes(repeat, 1));
    }
  }
  CHECK(shifts > 500);
}
