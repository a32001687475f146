// The parts that both allocator models are made of: segments from a driver, cut into blocks.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <tuple>
#include <vector>

#include "allocators/workload.hpp"

namespace planner {

struct Block;

// Best fit first. `order` is 0 where ties go by address alone.
struct FreeKey {
  i64 size, order, address;
  Block* block;

  bool operator<(const FreeKey& other) const {
    return std::tie(size, order, address) < std::tie(other.size, other.order, other.address);
  }
};
using FreeSet = std::multiset<FreeKey>;

struct Cache {
  i64 stream, pool;
  bool small;
  FreeSet free{};
  FreeSet unmapped{};  // with no size in the key, so lowest address first
};

struct Block {
  enum State : char { kInUse, kFree, kUnmapped };

  i64 address, size;
  i64 order, page_origin;  // of its segment
  Cache* cache;
  bool expandable;
  State state = kInUse;
  Block *before = nullptr, *after = nullptr;  // its neighbours within its segment
  FreeSet::iterator listing{};                // unless it is in use
  i64 listed_at = 0;                          // on Heap::clock

  i64 end() const { return address + size; }
  bool is_whole_segment() const { return !before && !after; }
  bool is_releasable() const { return is_whole_segment() && !expandable; }
};

inline FreeSet::iterator best_fit(const FreeSet& blocks, i64 size) {
  return blocks.lower_bound({size, kUnset, kUnset, nullptr});
}

// A block that is handed to these functions is in use, unless they say otherwise.
class Heap {
 public:
  Heap(Outcome& outcome, Detail detail) : outcome_(outcome), detail_(detail) {}

  Block* new_segment(Cache& cache, i64 address, i64 size, i64 order, bool expandable);
  // Cuts the block after `size` bytes and returns the rest.
  Block* split(Block* block, i64 size);
  // Absorbs the block's neighbours that are in that state, and lists it.
  void list(Block* block, Block::State state);
  // Puts a listed block in use.
  Block* take(Block* block);
  // Forgets a listed block that has no neighbours.
  void discard(Block* block) { spare_blocks_.push_back(take(block)); }
  // Gives a free, whole segment back to the driver.
  void release(Block* block);
  void release_whole_segments(Cache& cache);

  // Whether `bytes` more stay within the limit.
  bool admits(i64 bytes, i64 limit);
  // Accounts for a dealing with the driver.
  void record(Action action, const Cache& cache, i64 address, i64 size);
  // Addresses that no recording supplies. Like a driver's on Linux, they go downwards.
  i64 invent_address(i64 size);

  // Frees the blocks that the program has let go of, but other streams still use.
  std::function<void()> wait_for_streams;

  i64 reserved = 0;
  i64 time = 0;
  i64 clock = 0;  // by which free blocks age

 private:
  Block* new_block(const Block& value);

  Outcome& outcome_;
  Detail detail_;
  i64 lowest_invented_ = i64{1} << 56;
  std::deque<Block> blocks_;
  std::vector<Block*> spare_blocks_;
  std::vector<FreeSet::node_type> spare_nodes_;
};

}  // namespace planner
