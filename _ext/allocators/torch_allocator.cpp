#include <algorithm>
#include <bit>

#include "allocators/expandable.hpp"
#include "allocators/models.hpp"
#include "allocators/simulate.hpp"

namespace planner {
namespace {

constexpr i64 kMinBlock = 512;
constexpr i64 kLargestSmall = kMiB;
constexpr i64 kSmallSegment = 2 * kMiB;
constexpr i64 kOwnSegmentFrom = 10 * kMiB;
constexpr i64 kSegmentUnit = 2 * kMiB;

class TorchAllocator {
 public:
  TorchAllocator(const CacheNames& names, const TorchSettings& settings, Outcome& outcome,
                 Detail detail)
      : heap(outcome, detail), settings_(settings), outcome_(outcome) {
    for (i64 cache = 0; cache < names.stream.size(); ++cache) {
      for (bool small : {false, true}) {
        caches_.push_back({names.stream[cache], names.pool[cache], small});
      }
    }
  }

  // Returns the block of each request that the seed serves.
  std::vector<Block*> plant(const Workload& workload, Limits limits) {
    const Seed& seed = workload.seed;
    std::vector<Block*> held(workload.requests.size.size());
    std::vector<Block*> unmapped_end(caches_.size());
    for (i64 row = 0, next_block = 0; row < seed.segment_address.size(); ++row) {
      const i64 cache = 2 * seed.segment_cache[row] + (seed.segment_small[row] != 0);
      Block* rest = plant_segment(seed, row, caches_[cache], unmapped_end[cache]);
      for (; rest && next_block < seed.block_address.size(); ++next_block) {
        const i64 address = seed.block_address[next_block], size = seed.block_size[next_block];
        if (address >= rest->end()) break;
        if (address < rest->address || size <= 0 || address + size > rest->end()) continue;
        Block* block = drop_front(rest, address - rest->address, Block::kFree);
        rest = size < block->size ? heap.split(block, size) : nullptr;
        held[seed.block_request[next_block]] = block;
      }
      if (rest) heap.list(rest, Block::kFree);
    }
    segments_made_ = seed.segment_address.size();

    const i64 limit = std::min(limits.capacity, limits.allowed);
    if (!heap.admits(0, limit)) release_cached(0);
    if (!heap.admits(0, limit)) outcome_.failure_time = 0;
    outcome_.peak_reserved = heap.reserved;
    return held;
  }

  Block* allocate(const Ask& ask, Limits limits) {
    const i64 size = round_request(ask.size, settings_);
    Cache& cache = cache_for(ask.cache, size <= kLargestSmall);
    heap.clock += !cache.small && cache.pool == 0;
    Block* block = ask.retried ? nullptr : take_cached(cache, size);
    if (!block) block = obtain(cache, size, ask, limits);
    if (block && should_split(block, size)) heap.list(heap.split(block, size), Block::kFree);
    return block;
  }

  void empty_pool(i64 cache) { release_cached(cache_for(cache, false).pool); }

  // Where the model has strayed from the recording, any segment of that size stands in.
  void release_segment(i64 cache, i64 size, i64 address) {
    const FreeSet& blocks = cache_for(cache, size == kSmallSegment).free;
    Block* chosen = nullptr;
    for (auto next = best_fit(blocks, size); next != blocks.end() && next->size == size; ++next) {
      Block* block = next->block;
      if (block->is_releasable() && (!chosen || block->address == address)) chosen = block;
    }
    if (chosen) heap.release(chosen);
  }

  Heap heap;

 private:
  Cache& cache_for(i64 cache, bool small) { return caches_[2 * cache + small]; }

  i64 page_size(const Cache& cache) const {
    return cache.small ? kSmallSegment : settings_.large_segment_size;
  }

  i64 segment_size(const Cache& cache, i64 size) const {
    return size < kOwnSegmentFrom ? page_size(cache) : round_up(size, kSegmentUnit);
  }

  i64 tie_order(i64 creation) const { return settings_.ties_by_creation ? creation : 0; }

  Block* drop_front(Block* block, i64 bytes, Block::State state) {
    if (bytes == 0) return block;
    Block* rest = heap.split(block, bytes);
    heap.list(block, state);
    return rest;
  }

  // The mapped ranges of one cache share an expandable segment. An empty range marks its start.
  Block* plant_segment(const Seed& seed, i64 row, Cache& cache, Block*& unmapped_end) {
    const i64 address = seed.segment_address[row], size = seed.segment_size[row];
    const i64 order = tie_order(seed.segment_order[row]);
    heap.reserved += size;
    if (!seed.segment_expandable[row]) {
      return size ? heap.new_segment(cache, address, size, order, false) : nullptr;
    }
    const bool continues =
        unmapped_end && unmapped_end->address <= address && address + size < unmapped_end->end();
    Block* block = continues
                       ? heap.take(unmapped_end)
                       : heap.new_segment(cache, address, size + kExpandableRange, order, true);
    Block* mapped = size ? drop_front(block, address - block->address, Block::kUnmapped) : nullptr;
    unmapped_end = mapped ? heap.split(mapped, size) : block;
    heap.list(unmapped_end, Block::kUnmapped);
    return mapped;
  }

  Block* take_cached(Cache& cache, i64 size) {
    auto fit = best_fit(cache.free, size);
    if (fit != cache.free.end() && fit->block->expandable) {
      if (settings_.expandable_segments) {
        fit = skip_growable(cache.free, fit);
      } else {
        while (fit != cache.free.end() && fit->block->expandable) ++fit;
      }
    }
    if (fit == cache.free.end()) return nullptr;
    const bool too_large = size < settings_.max_split_size
                               ? fit->size >= settings_.max_split_size
                               : fit->size >= size + settings_.max_non_split_rounding;
    return too_large ? nullptr : heap.take(fit->block);
  }

  bool should_split(const Block* block, i64 size) const {
    const i64 rest = block->size - size;
    if (block->cache->small || settings_.expandable_segments) return rest >= kMinBlock;
    return size < settings_.max_split_size && rest > kLargestSmall;
  }

  // The cache is not searched again between these attempts.
  Block* obtain(Cache& cache, i64 size, const Ask& ask, Limits limits) {
    if (limits.allowed != kForever && settings_.garbage_collection_threshold > 0) {
      collect_garbage(settings_.garbage_collection_threshold * limits.allowed);
    }
    if (Block* block = ask_driver(cache, size, ask, limits)) return block;
    poll_interrupt();
    if (settings_.throw_on_oom && !heap.admits(segment_size(cache, size), limits.allowed)) {
      return nullptr;
    }
    if (release_oversize(cache, size)) {
      if (Block* block = ask_driver(cache, size, ask, limits)) return block;
    }
    // A private pool is filled during a graph capture, when the cache may not be emptied.
    if (cache.pool != 0) return nullptr;
    heap.wait_for_streams();
    release_cached(0);
    ++outcome_.retries;
    return ask_driver(cache, size, ask, limits);
  }

  Block* ask_driver(Cache& cache, i64 size, const Ask& ask, Limits limits) {
    const i64 bytes = segment_size(cache, size);
    if (!heap.admits(bytes, limits.allowed)) return nullptr;
    if (settings_.expandable_segments) {
      Block* room = find_room(cache, size);
      if (!room) {
        const i64 range = round_up(size + kExpandableRange, page_size(cache));
        room = new_segment(cache, range, ask.driver_size == kNone ? ask.driver_address : 0);
        heap.list(room, Block::kUnmapped);
      }
      return map_room(heap, room, size, page_size(cache), limits.capacity);
    }
    if (!heap.admits(bytes, limits.capacity)) return nullptr;
    Block* block = new_segment(cache, bytes, ask.driver_size == bytes ? ask.driver_address : 0);
    heap.record(Action::kSegmentAlloc, cache, block->address, bytes);
    return block;
  }

  Block* new_segment(Cache& cache, i64 size, i64 recorded_address) {
    return heap.new_segment(cache, recorded_address ? recorded_address : heap.invent_address(size),
                            size, tie_order(segments_made_++), settings_.expandable_segments);
  }

  void release_cached(i64 pool) {
    for (Cache& cache : caches_) {
      if (cache.pool != pool) continue;
      heap.release_whole_segments(cache);
      unmap_free_pages(heap, cache, page_size(cache));
    }
  }

  // Returns whether it released enough to be worth another attempt.
  bool release_oversize(Cache& cache, i64 size) {
    if (settings_.max_split_size == kForever) return false;
    const i64 wanted = std::max(size, settings_.max_split_size);
    const auto fit = best_fit(cache.free, wanted);
    if (fit != cache.free.end() && fit->block->is_releasable()) {
      heap.release(fit->block);
      return true;
    }
    i64 released = 0;
    for (auto above = fit; released < wanted && above != cache.free.begin();) {
      Block* block = std::prev(above)->block;
      if (block->size < settings_.max_split_size) break;
      if (block->is_releasable()) {
        released += block->size;
        heap.release(block);
      } else {
        --above;
      }
    }
    return released >= wanted;
  }

  // Releases the whole large segments of at least the mean age, until it is under the threshold.
  void collect_garbage(i64 threshold) {
    if (heap.reserved <= threshold) return;
    poll_interrupt();
    std::vector<Block*> idle;
    for (const Cache& cache : caches_) {
      if (cache.small || cache.pool != 0) continue;
      for (const FreeKey& key : cache.free) {
        if (key.block->is_releasable()) idle.push_back(key.block);
      }
    }
    while (heap.reserved > threshold && !idle.empty()) {
      i64 total_age = 0;
      for (const Block* block : idle) total_age += heap.clock - block->listed_at;
      const i64 count = std::ssize(idle);
      std::erase_if(idle, [&](Block* block) {
        const bool old = (heap.clock - block->listed_at) * count >= total_age;
        if (old) heap.release(block);
        return old;
      });
    }
  }

  const TorchSettings& settings_;
  Outcome& outcome_;
  std::vector<Cache> caches_;
  i64 segments_made_ = 0;
};

}  // namespace

i64 round_request(i64 size, const TorchSettings& settings) {
  const i64 octave = static_cast<i64>(std::bit_width(static_cast<u64>(size / kMiB))) - 1;
  const i64 divisions =
      settings.divisions[std::clamp<i64>(octave, 0, std::ssize(settings.divisions) - 1)];
  if (divisions <= 1 || size <= kMinBlock * divisions) return round_up(size, kMinBlock);
  return round_up(size, std::bit_floor(static_cast<u64>(size)) / divisions);
}

Outcome simulate_torch(const Workload& workload, const TorchSettings& settings, Limits limits,
                       Detail detail) {
  Outcome outcome;
  TorchAllocator allocator(workload.caches, settings, outcome, detail);
  std::vector<Block*> held = allocator.plant(workload, limits);
  Simulation(allocator, workload, limits, detail, outcome, std::move(held)).run();
  return outcome;
}

}  // namespace planner
