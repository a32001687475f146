#include "allocators/expandable.hpp"

#include <algorithm>

namespace planner {
namespace {

bool is(const Block* block, Block::State state) { return block && block->state == state; }

i64 grown_size(const Block* block) {
  return block->size + (is(block->after, Block::kUnmapped) ? block->after->size : 0);
}

}  // namespace

FreeSet::iterator skip_growable(const FreeSet& blocks, FreeSet::iterator fit) {
  for (auto next = std::next(fit); fit->block->expandable && next != blocks.end() &&
                                   grown_size(next->block) < grown_size(fit->block);) {
    fit = next++;
  }
  return fit;
}

Block* find_room(const Cache& cache, i64 size) {
  for (const FreeKey& hole : cache.unmapped) {
    Block* first = is(hole.block->before, Block::kFree) ? hole.block->before : hole.block;
    i64 room = 0;
    for (Block* block = first; block && !is(block, Block::kInUse); block = block->after) {
      room += block->size;
      if (room >= size) return first;
    }
  }
  return nullptr;
}

Block* map_room(Heap& heap, Block* room, i64 size, i64 page, i64 capacity) {
  while (is(room, Block::kUnmapped) || room->size < size) {
    const bool begun = is(room, Block::kFree);
    Block* hole = begun ? room->after : room;
    const i64 bytes = std::min(hole->size, round_up(size - (begun ? room->size : 0), page));
    if (!heap.admits(bytes, capacity)) return nullptr;
    heap.take(hole);
    if (bytes < hole->size) heap.list(heap.split(hole, bytes), Block::kUnmapped);
    heap.record(Action::kSegmentMap, *hole->cache, hole->address, bytes);
    heap.list(hole, Block::kFree);
    room = hole;
  }
  return heap.take(room);
}

void unmap_free_pages(Heap& heap, Cache& cache, i64 page) {
  std::vector<Block*> large_enough;
  for (auto next = best_fit(cache.free, page); next != cache.free.end(); ++next) {
    if (next->block->expandable) large_enough.push_back(next->block);
  }
  for (Block* block : large_enough) {
    const i64 lead = ((block->page_origin - block->address) % page + page) % page;
    const i64 bytes = (block->size - lead) / page * page;
    if (bytes == 0) continue;
    heap.take(block);
    if (lead > 0) {
      Block* head = block;
      block = heap.split(head, lead);
      heap.list(head, Block::kFree);
    }
    if (bytes < block->size) heap.list(heap.split(block, bytes), Block::kFree);
    heap.record(Action::kSegmentUnmap, cache, block->address, bytes);
    heap.list(block, Block::kUnmapped);
    if (block->is_whole_segment()) heap.discard(block);
  }
}

}  // namespace planner
