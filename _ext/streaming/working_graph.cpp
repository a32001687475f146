#include "streaming/working_graph.hpp"

#include <algorithm>

namespace planner {

// A copy of the column, which takes its place.
std::vector<i64>& WorkingGraph::own(Column& column) {
  auto& values = columns_.emplace_back(column.size());
  for (i64 row = 0; row < column.size(); ++row) values[row] = column[row];
  column = values;
  return values;
}

WorkingGraph::WorkingGraph(const Graph& whole, const std::vector<i64>& order, Column sources)
    : graph(whole) {
  auto& size = own(graph.size);
  for (i64 i = 0; i < sources.size(); ++i) {
    if (whole.may_live_on_host(sources[i])) size[sources[i]] = 0;
  }

  const i64 ops = whole.ops();
  std::vector<i64> place(ops);
  for (i64 at = 0; at < ops; ++at) place[order[at]] = at;
  auto &producer = own(graph.producer), &start = own(graph.start), &end = own(graph.end);
  for (i64 b = 0; b < whole.buffers(); ++b) {
    if (producer[b] != kNone) producer[b] = place[producer[b]];
    if (!whole.is_source(b)) continue;
    if (0 < start[b] && start[b] < ops) start[b] = place[start[b]];
    if (whole.source_end(b) < ops) end[b] = place[end[b] - 1] + 1;
  }
  for (auto column :
       {&Graph::cost, &Graph::recomputable, &Graph::repeat_skips_updates, &Graph::random}) {
    auto& values = own(graph.*column);
    for (i64 at = 0; at < ops; ++at) values[at] = (whole.*column)[order[at]];
  }
  for (auto lists : {&Graph::inputs, &Graph::outputs, &Graph::updates}) {
    auto &offsets = columns_.emplace_back(1), &values = columns_.emplace_back();
    for (i64 op : order) {
      std::ranges::copy((whole.*lists)[op], std::back_inserter(values));
      offsets.push_back(values.size());
    }
    graph.*lists = {offsets.data(), values.data()};
  }
}

}  // namespace planner
