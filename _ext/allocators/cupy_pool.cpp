#include "allocators/models.hpp"
#include "allocators/simulate.hpp"

namespace planner {
namespace {

class CupyPool {
 public:
  CupyPool(const CacheNames& names, Outcome& outcome, Detail detail)
      : heap(outcome, detail), outcome_(outcome) {
    for (i64 cache = 0; cache < names.stream.size(); ++cache) {
      caches_.push_back({names.stream[cache], names.pool[cache], false});
    }
  }

  Block* allocate(const Ask& ask, Limits limits) {
    const i64 size = round_up(ask.size, 512);
    Cache& cache = caches_[ask.cache];
    if (const auto fit = best_fit(cache.free, size); fit != cache.free.end()) {
      Block* block = heap.take(fit->block);
      if (block->size > size) heap.list(heap.split(block, size), Block::kFree);
      return block;
    }
    if (!heap.admits(size, limits.capacity)) {
      poll_interrupt();
      ++outcome_.retries;
      empty_pool(ask.cache);
      if (!heap.admits(size, limits.capacity)) return nullptr;
    }
    Block* block = heap.new_segment(cache, heap.invent_address(size), size, 0, false);
    heap.record(Action::kSegmentAlloc, cache, block->address, size);
    return block;
  }

  void empty_pool(i64 /*cache*/) {
    for (Cache& cache : caches_) heap.release_whole_segments(cache);
  }

  void release_segment(i64 /*cache*/, i64 /*size*/, i64 /*address*/) {}

  Heap heap;

 private:
  Outcome& outcome_;
  std::vector<Cache> caches_;
};

}  // namespace

Outcome simulate_cupy(const Workload& workload, Limits limits, Detail detail) {
  Outcome outcome;
  CupyPool pool(workload.caches, outcome, detail);
  Simulation(pool, workload, limits, detail, outcome, {}).run();
  return outcome;
}

}  // namespace planner
