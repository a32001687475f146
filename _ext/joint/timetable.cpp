#include "joint/timetable.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/lifetimes.hpp"

namespace planner {
namespace {

using Clocks = std::vector<double>;  // when each step starts, and then the finish

void end_sends_early(std::vector<Transfer>& sends, const LinkTerms& link, const Clocks& clock) {
  std::ranges::sort(sends, {}, [](const Transfer& t) { return std::pair(t.start, t.buffer); });
  double busy_until = 0;
  for (Transfer& send : sends) {
    busy_until = std::max(busy_until, clock[send.start]) + link.duration(send.buffer);
    send.end = std::lower_bound(&clock[send.start], &clock[send.end], busy_until) - clock.data();
    busy_until = std::min(busy_until, clock[send.end]);
  }
}

void start_fetches_late(std::vector<Transfer>& fetches, const LinkTerms& link,
                        const Clocks& clock) {
  std::ranges::sort(fetches, {}, [](const Transfer& t) { return std::pair(t.end, t.buffer); });
  i64 previous = 0;  // a queue runs in the order of issue
  for (Transfer& fetch : fetches) previous = fetch.start = std::max(fetch.start, previous);
  double latest = clock.back();
  for (auto fetch = fetches.rbegin(); fetch != fetches.rend(); ++fetch) {
    latest = std::min(latest, clock[fetch->end]) - link.duration(fetch->buffer);
    const double* too_late = std::upper_bound(&clock[fetch->start], &clock[fetch->end], latest);
    fetch->start = std::max<i64>(fetch->start, too_late - clock.data() - 1);
  }
}

// The sends must be listed in the order of issue, and the fetches likewise after them.
double duration(const Setting& setting, const std::vector<i64>& schedule, Transfers transfers) {
  const auto first_fetch = std::ranges::find(transfers, 1, &Transfer::to_device);
  std::array next{transfers.begin(), first_fetch}, last{first_fetch, transfers.end()};
  std::vector<std::array<double, 2>> due(schedule.size() + 1);
  double clock = 0, free_at[2] = {};
  for (i64 step = 0; step <= std::ssize(schedule); ++step) {
    for (int way : {0, 1}) {
      for (auto& t = next[way]; t != last[way] && t->start == step; ++t) {
        const double copying = setting.graph.size[t->buffer] * 1e9 / setting.link_bytes_per_second;
        due[t->end][way] = free_at[way] = std::max(free_at[way], clock) + std::ceil(copying);
      }
      clock = std::max(clock, due[step][way]);
    }
    if (step < std::ssize(schedule)) clock += setting.graph.cost[schedule[step]];
  }
  return clock;
}

}  // namespace

Timetable timetable_of(const Graph& graph, const StorageGraph& model, const LinkTerms& link,
                       const std::vector<int>& steps) {
  Timetable timetable;
  Clocks clock{0};
  std::vector<Transfer> sends, fetches;
  std::vector<i64> written(graph.buffers()), arriving(graph.buffers(), kNone);
  const auto await = [&](int storage) {
    const i64 fetch = std::exchange(arriving[storage], kNone);
    if (fetch != kNone) fetches[fetch].end = std::ssize(timetable.schedule);
  };
  for (i64 op : model.with_views(steps)) {
    const i64 step = std::ssize(timetable.schedule);
    if (model.is_send(op)) {
      const int storage = model.reads(op)[0].storage;
      sends.push_back({storage, false, written[storage], step});
    } else if (model.is_fetch(op)) {
      const int storage = model.writes(op)[0];
      await(storage);
      arriving[storage] = std::ssize(fetches);
      fetches.push_back({storage, true, step, step});
    } else {
      for (const auto& read : model.reads(op)) await(read.storage);
      for (int storage : model.writes(op)) await(storage), written[storage] = step + 1;
      timetable.schedule.push_back(op);
      clock.push_back(clock.back() + graph.cost[op]);
    }
  }
  for (const auto& read : model.reads(model.finish())) await(read.storage);

  end_sends_early(sends, link, clock);
  start_fetches_late(fetches, link, clock);
  for (const auto* way : {&sends, &fetches}) {
    for (const Transfer& transfer : *way) timetable.add(transfer);
  }
  return timetable;
}

Timetable measured(const Setting& setting, Timetable timetable) {
  const Graph& graph = setting.graph;
  const Transfers transfers = as_transfers(timetable.transfers.data(), timetable.transfers.size());
  const Copies copies =
      find_copies(graph, timetable.schedule, Release::kAfterLastRead, transfers, timetable.on_host);
  timetable.peak = peak_bytes(graph, copies, setting.unit);
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (graph.external[b]) timetable.peak += round_up(graph.size[b], setting.unit);
  }
  double added = duration(setting, timetable.schedule, transfers);
  for (i64 op = 0; op < graph.ops(); ++op) added -= graph.cost[op];
  timetable.cost = std::clamp(added, 0.0, kMostStall);
  return timetable;
}

}  // namespace planner
