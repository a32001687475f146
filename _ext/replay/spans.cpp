#include <algorithm>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"
#include "replay/program.hpp"

namespace planner {
namespace {

constexpr std::size_t kFewestBirthsInPart = 256;

struct Spans {
  std::vector<i64> from, until;  // per placement: when its value exists
};

Spans spans_of_values(const Graph& graph, const PlanView& plan) {
  std::vector<i64> row_of = large_vector(graph.buffers(), kNone);
  for (i64 row = 0; row < plan.buffer.size(); ++row) {
    if (row_of[plan.buffer[row]] != kNone) throw Failure{"placed-twice", plan.buffer[row]};
    row_of[plan.buffer[row]] = row;
  }
  i64 finish = kUnset;
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (!graph.external[b]) finish = std::max(finish, graph.end[b]);
  }
  Spans spans{large_vector(plan.buffer.size(), kForever), large_vector(plan.buffer.size(), kUnset)};
  for (i64 b = 0; b < graph.buffers(); ++b) {
    const i64 storage = graph.storage[b], row = row_of[storage];
    if (graph.external[storage]) continue;
    if (row == kNone) throw Failure{"no-memory", storage, graph.start[storage]};
    if (graph.start[b] != kUnset) spans.from[row] = std::min(spans.from[row], graph.start[b]);
    spans.until[row] = std::max(spans.until[row], graph.keep[b] ? finish : graph.end[b]);
  }
  for (i64 row = 0; row < plan.buffer.size(); ++row) {
    if (plan.start[row] > spans.from[row])
      throw Failure{"no-memory", plan.buffer[row], spans.from[row]};
    if (plan.end[row] < spans.until[row])
      throw Failure{"no-memory", plan.buffer[row], plan.end[row]};
  }
  return spans;
}

}  // namespace

// Compacting a long trace as a whole would give each buffer a word for every address that any
// other ever uses. Parts keep that linear: each begins by filling the live buffers afresh.
void program_spans(const Graph& graph, const PlanView& plan, bool in_parts,
                   const CommandSink& sink) {
  const Spans spans = spans_of_values(graph, plan);
  Commands commands;
  reserve_large(commands, 2 * plan.buffer.size());
  const auto emit = [&](bool fills, i64 row, i64 time) {
    const i64 b = plan.buffer[row];
    if (graph.size[b] == 0) return;
    commands.push_back({fills, u64(plan.offset[row]), u64(graph.size[b]), combine(0, b), b, time});
  };

  const std::vector<i64> deaths = order_by(spans.until);
  auto death = deaths.begin();
  std::vector<i64> in_part;
  std::size_t carried = 0;
  for (i64 born : order_by(spans.from)) {
    poll_interrupt(born);
    const i64 now = spans.from[born];
    for (; spans.until[*death] <= now; ++death) emit(false, *death, spans.until[*death]);
    if (in_parts && in_part.size() - carried >= std::max(carried, kFewestBirthsInPart)) {
      std::erase_if(in_part, [&](i64 row) { return spans.until[row] <= now; });
      for (i64 row : in_part) emit(false, row, now);
      sink(commands);
      commands.clear();
      for (i64 row : in_part) emit(true, row, now);
      carried = in_part.size();
    }
    emit(true, born, now);
    in_part.push_back(born);
  }
  for (; death != deaths.end(); ++death) emit(false, *death, spans.until[*death]);
  sink(commands);
}

}  // namespace planner
