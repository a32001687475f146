#include "replay/replay.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/interrupt.hpp"
#include "core/large.hpp"
#include "core/sorting.hpp"

namespace planner {
namespace {

using replay::Command;
using replay::Word;

constexpr Word kWordsBetweenPolls = 1 << 16;

void check_inside_arena(const Graph& graph, const PlanView& plan) {
  i64 arena = plan.peak_bytes;
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (!graph.external[b]) continue;
    arena -= round_up(graph.size[b], plan.alignment);
    if (arena < 0) throw Loss{"outside-arena", b};
  }
  for (i64 row = 0; row < plan.buffer.size(); ++row) {
    const i64 b = plan.buffer[row];
    if (!graph.is_placed(b)) throw Loss{"not-placeable", b};
    if (plan.offset[row] < 0 || plan.offset[row] > arena - graph.size[b]) {
      throw Loss{"outside-arena", b};
    }
  }
}

void compact_addresses(Commands& commands) {
  std::vector<i64> edges;
  reserve_large(edges, 2 * commands.size());
  for (const Command& command : commands) {
    edges.push_back(command.address);
    edges.push_back(command.address + command.size);
  }
  i64 previous = kNone, address = -8;
  for (i64 edge : order_by(edges)) {
    if (edges[edge] != previous) address += 8;
    previous = std::exchange(edges[edge], address);
  }
  for (std::size_t i = 0; i < commands.size(); ++i) {
    commands[i].address = edges[2 * i];
    commands[i].size = edges[2 * i + 1] - edges[2 * i];
  }
}

Loss feed(const Graph& graph, const PlanView& plan, bool compact, const CommandSink& sink) {
  const auto prepared = [&](Commands& commands) {
    if (compact) compact_addresses(commands);
    sink(commands);
  };
  try {
    check_inside_arena(graph, plan);
    if (graph.ops() == 0) {
      program_spans(graph, plan, compact, prepared);
    } else {
      program_schedule(graph, plan, prepared);
    }
  } catch (const Loss& loss) {
    return loss;
  }
  return {};
}

// The host stops at the first difference, so the drift that it fills with is always zero.
void run_on_host(const Commands& commands) {
  Word top = 0, done = 0;
  for (const Command& command : commands) top = std::max(top, command.address + command.size);
  std::vector<Word> words = large_vector<Word>(top / 8 + 1);
  auto* arena = reinterpret_cast<unsigned char*>(words.data());
  for (const Command command : commands) {
    for (Word begin = 0; begin < replay::word_count(command); begin += kWordsBetweenPolls) {
      const Word end = std::min(begin + kWordsBetweenPolls, replay::word_count(command));
      Word difference = 0;
      if (command.fills) {
        for (Word i = begin; i < end; ++i) replay::fill_word(arena, command, i, 0);
      } else {
        for (Word i = begin; i < end; ++i) difference |= replay::check_word(arena, command, i);
      }
      if (difference != 0) throw Loss{"wrong-bytes", command.buffer, command.step};
      if ((done += end - begin) >= kWordsBetweenPolls) {
        done = 0;
        poll_interrupt();
      }
    }
  }
}

}  // namespace

Loss replay_on_host(const Graph& graph, const PlanView& plan, bool compact) {
  return feed(graph, plan, compact, run_on_host);
}

Loss write_program(const Graph& graph, const PlanView& plan, bool compact,
                   std::vector<i64>& fields) {
  return feed(graph, plan, compact, [&](const Commands& commands) {
    if (commands.empty()) return;
    const std::size_t used = fields.size(), bytes = commands.size() * sizeof(Command);
    fields.resize(used + bytes / sizeof(i64));
    std::memcpy(&fields[used], commands.data(), bytes);
  });
}

}  // namespace planner
