#include "joint/floor.hpp"

#include <utility>

namespace planner {

Floor operand_floor(const Graph& graph, const StorageGraph& model, bool host_sources) {
  const auto may_leave = [&](i64 b) { return host_sources && graph.may_live_on_host(b); };
  std::vector<i64> sources(model.finish() + 2);  // the change in their bytes at each operator
  for (i64 b = 0; b < graph.buffers(); ++b) {
    if (!graph.is_source(b) || may_leave(b)) continue;
    const auto& source = model.storages[b];
    sources[source.born] += source.size;
    if (source.last_use != kNone) sources[source.last_use + 1] -= source.size;
  }
  Floor floor;
  i64 held = 0;
  std::vector<int> last_reader(graph.buffers(), kNone);
  for (int op = 0; op <= model.finish(); ++op) {
    i64 bytes = (held += sources[op]) + model.ops[op].made;
    int previous = kNone;
    for (const auto& read : model.reads(op)) {
      const auto& storage = model.storages[read.storage];
      if (std::exchange(previous, read.storage) == read.storage) continue;
      if (storage.producer != kNone && !read.could_overwrite) bytes += storage.size;
    }
    for (i64 input : op < model.finish() ? graph.inputs[op] : std::span<const i64>()) {
      const i64 b = graph.storage[input];
      if (may_leave(b) && std::exchange(last_reader[b], op) != op) bytes += model.storages[b].size;
    }
    if (bytes > floor.bytes) floor = {bytes, op};
  }
  return floor;
}

}  // namespace planner
