#include "streaming/working_graph.hpp"

#include <algorithm>
#include <utility>

namespace planner {

WorkingGraph::WorkingGraph(const Graph& whole, i64 unit, const std::vector<i64>& order, Column sources) {
  const i64 ops = whole.ops(), buffers = whole.buffers();
  std::vector<i64> place(ops), last_reader(buffers, ops);
  for (i64 at = 0; at < ops; ++at) place[order[at]] = at;

  // The output of the operator at each place is buffer `buffers + place`.
  const auto extended = [&](Column Graph::* column, i64 value) -> std::vector<i64>& {
    auto& values = owned(std::vector<i64>(buffers + ops, value));
    for (i64 b = 0; b < buffers; ++b) values[b] = (whole.*column)[b];
    graph.*column = values;
    return values;
  };
  auto &size = extended(&Graph::size, 0), &storage = extended(&Graph::storage, 0);
  auto &start = extended(&Graph::start, kUnset), &end = extended(&Graph::end, kUnset);
  auto& producer = extended(&Graph::producer, kNone);
  for (auto column : {&Graph::overwrites, &Graph::offset}) extended(column, kNone);
  for (auto column : {&Graph::external, &Graph::keep}) extended(column, 0);
  extended(&Graph::alignment, 1);
  for (i64 b = 0; b < buffers; ++b) {
    if (producer[b] != kNone) producer[b] = place[producer[b]];
    if (!whole.is_source(b)) continue;
    if (0 < start[b] && start[b] < ops) start[b] = place[start[b]];
    if (whole.source_end(b) < ops) end[b] = place[end[b] - 1] + 1;
  }
  for (i64 i = 0; i < sources.size(); ++i) {
    if (whole.may_live_on_host(sources[i])) size[sources[i]] = 0, last_reader[sources[i]] = kNone;
  }
  for (i64 at = 0; at < ops; ++at) {
    const i64 op = order[at];
    storage[buffers + at] = buffers + at;
    const auto is_view = [&](i64 b) { return whole.is_view(b); };
    if (whole.updates[op].empty() && std::ranges::all_of(whole.outputs[op], is_view)) continue;
    for (i64 input : whole.inputs[op]) {
      const i64 b = whole.storage[input];
      if (last_reader[b] >= at) continue;
      last_reader[b] = at;
      size[buffers + at] += round_up(whole.size[b], unit);
      producer[buffers + at] = at;
    }
  }

  for (auto column : {&Graph::cost, &Graph::recomputable, &Graph::repeat_skips_updates, &Graph::random}) {
    auto& values = owned({});
    for (i64 op : order) values.push_back((whole.*column)[op]);
    graph.*column = values;
  }
  for (auto lists : {&Graph::inputs, &Graph::outputs, &Graph::updates}) {
    auto &offsets = owned({0}), &values = owned({});
    for (i64 at = 0; at < ops; ++at) {
      std::ranges::copy((whole.*lists)[order[at]], std::back_inserter(values));
      if (lists == &Graph::outputs && producer[buffers + at] == at) values.push_back(buffers + at);
      offsets.push_back(values.size());
    }
    graph.*lists = {offsets.data(), values.data()};
  }
}

}  // namespace planner
