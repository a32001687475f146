#include "allocators/heap.hpp"

#include <algorithm>

namespace planner {
namespace {

FreeSet& set_of(const Block* block) {
  return block->state == Block::kFree ? block->cache->free : block->cache->unmapped;
}

}  // namespace

Block* Heap::new_block(const Block& value) {
  if (spare_blocks_.empty()) return &blocks_.emplace_back(value);
  Block* block = spare_blocks_.back();
  spare_blocks_.pop_back();
  *block = value;
  return block;
}

Block* Heap::new_segment(Cache& cache, i64 address, i64 size, i64 order, bool expandable) {
  return new_block({address, size, order, address, &cache, expandable});
}

Block* Heap::split(Block* block, i64 size) {
  Block* rest = new_block(*block);
  rest->address += size;
  rest->size -= size;
  rest->before = block;
  if (rest->after) rest->after->before = rest;
  block->size = size;
  block->after = rest;
  return rest;
}

void Heap::list(Block* block, Block::State state) {
  if (Block* before = block->before; before && before->state == state) {
    spare_blocks_.push_back(take(before));
    block->address = before->address;
    block->size += before->size;
    block->before = before->before;
    if (block->before) block->before->after = block;
  }
  if (Block* after = block->after; after && after->state == state) {
    spare_blocks_.push_back(take(after));
    block->size += after->size;
    block->after = after->after;
    if (block->after) block->after->before = block;
  }
  block->state = state;
  block->listed_at = clock;
  const FreeKey key = state == Block::kFree
                          ? FreeKey{block->size, block->order, block->address, block}
                          : FreeKey{0, 0, block->address, block};
  if (spare_nodes_.empty()) {
    block->listing = set_of(block).insert(key);
  } else {
    spare_nodes_.back().value() = key;
    block->listing = set_of(block).insert(std::move(spare_nodes_.back()));
    spare_nodes_.pop_back();
  }
}

Block* Heap::take(Block* block) {
  spare_nodes_.push_back(set_of(block).extract(block->listing));
  block->state = Block::kInUse;
  return block;
}

void Heap::release(Block* block) {
  record(Action::kSegmentFree, *block->cache, block->address, block->size);
  discard(block);
}

void Heap::release_whole_segments(Cache& cache) {
  for (auto next = cache.free.begin(); next != cache.free.end();) {
    Block* block = (next++)->block;
    if (block->is_releasable()) release(block);
  }
}

bool Heap::admits(i64 bytes, i64 limit) {
  if (limit == kForever) return true;
  if (reserved + bytes <= limit) {
    outcome_.most_admitted = std::max(outcome_.most_admitted, reserved + bytes);
    return true;
  }
  outcome_.least_refused = std::min(outcome_.least_refused, reserved + bytes);
  return false;
}

void Heap::record(Action action, const Cache& cache, i64 address, i64 size) {
  const bool grows = action == Action::kSegmentAlloc || action == Action::kSegmentMap;
  reserved += grows ? size : -size;
  if (grows) outcome_.peak_reserved = std::max(outcome_.peak_reserved, reserved);
  if (detail_ == Detail::kEverything) {
    outcome_.events.push_back({time, static_cast<i64>(action), address, size, cache.stream,
                               cache.pool, kNone, kNone, false});
  }
}

i64 Heap::invent_address(i64 size) {
  if (lowest_invented_ <= size) lowest_invented_ = i64{1} << 62;
  return lowest_invented_ -= size;
}

}  // namespace planner
