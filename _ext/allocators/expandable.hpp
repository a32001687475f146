// PyTorch's expandable segments: long ranges of addresses whose pages are mapped on demand.
#pragma once

#include "allocators/heap.hpp"

namespace planner {

// PyTorch reserves 9/8 of the device. Any length that no device reaches gives the same choices.
inline constexpr i64 kExpandableRange = i64{1} << 40;

// Moves a best fit on past blocks that could grow, since those count as larger than they are.
FreeSet::iterator skip_growable(const FreeSet& blocks, FreeSet::iterator fit);

// The lowest block from which free and unmapped memory runs for `size` bytes, or null.
Block* find_room(const Cache& cache, i64 size);

// Maps pages until the room holds `size` bytes, and takes it. Null if the device is full.
Block* map_room(Heap& heap, Block* room, i64 size, i64 page, i64 capacity);

void unmap_free_pages(Heap& heap, Cache& cache, i64 page);

}  // namespace planner
