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
    if (arena < 0) throw Failure{"outside-arena", b};
  }
  for (i64 row = 0; row < plan.buffer.size(); ++row) {
    const i64 b = plan.buffer[row];
    if (!graph.is_placed(b)) throw Failure{"not-placeable", b};
    if (plan.offset[row] < 0 || plan.offset[row] > arena - graph.size[b]) {
      throw Failure{"outside-arena", b};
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

Failure feed(const Graph& graph, const PlanView& plan, bool compact, const CommandSink& sink) {
  const auto prepared = [&](Commands& commands) {
    if (compact) compact_addresses(commands);
    sink(commands);
  };
  try {
    check_inside_arena(graph, plan);
    if (graph.ops() == 0) {
      if (!plan.transfers.empty()) throw Failure{"impossible-transfer", plan.transfers[0].buffer};
      if (plan.on_host.size()) throw Failure{"not-for-host", plan.on_host[0]};
      program_spans(graph, plan, compact, prepared);
    } else {
      program_schedule(graph, plan, !compact, prepared);
    }
  } catch (const Failure& failure) {
    return failure;
  }
  return {};
}

// The host stops at the first difference, so the drift that it fills with is always zero.
void run_on_host(const Commands& commands) {
  Word top = 0, host_top = 0, done = 0;
  for (const Command& command : commands) {
    top = std::max(top, command.address + command.size);
    if (command.action == replay::kSend) host_top = std::max(host_top, command.seed + command.size);
  }
  std::vector<unsigned char> host(host_top);
  std::vector<Word> words = large_vector<Word>(top / 8 + 1);
  auto* arena = reinterpret_cast<unsigned char*>(words.data());
  for (const Command command : commands) {
    if (command.action == replay::kSend)
      std::memcpy(&host[command.seed], arena + command.address, command.size);
    if (command.action == replay::kFetch)
      std::memcpy(arena + command.address, &host[command.seed], command.size);
    if (command.action > replay::kFill) continue;
    for (Word begin = 0; begin < replay::word_count(command); begin += kWordsBetweenPolls) {
      const Word end = std::min(begin + kWordsBetweenPolls, replay::word_count(command));
      Word difference = 0;
      if (command.action == replay::kFill) {
        for (Word i = begin; i < end; ++i) replay::fill_word(arena, command, i, 0);
      } else {
        for (Word i = begin; i < end; ++i) difference |= replay::check_word(arena, command, i);
      }
      if (difference != 0) throw Failure{"wrong-bytes", command.buffer, command.step};
      if ((done += end - begin) >= kWordsBetweenPolls) {
        done = 0;
        poll_interrupt();
      }
    }
  }
}

}  // namespace

Failure replay_on_host(const Graph& graph, const PlanView& plan, bool compact) {
  return feed(graph, plan, compact, run_on_host);
}

Failure write_program(const Graph& graph, const PlanView& plan, bool compact,
                      std::vector<i64>& fields) {
  return feed(graph, plan, compact, [&](const Commands& commands) {
    if (commands.empty()) return;
    const std::size_t used = fields.size(), bytes = commands.size() * sizeof(Command);
    fields.resize(used + bytes / sizeof(i64));
    std::memcpy(&fields[used], commands.data(), bytes);
  });
}

}  // namespace planner
