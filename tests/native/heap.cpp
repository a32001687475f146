// The allocator models' heap against a table with the state of every byte.
#include "allocators/heap.cpp"

#include "check.hpp"
#include "recompute/random.hpp"

using namespace planner;

namespace {

using Extent = std::tuple<i64, i64, i64>;  // size, segment, address
constexpr i64 kSegmentSpacing = 64;

struct Bytes {
  std::vector<std::vector<Block::State>> segments;  // a released one is empty

  void set(const Block& block, Block::State state) {
    std::fill_n(&segments[block.order][block.address % kSegmentSpacing], block.size, state);
  }

  // The longest runs of bytes in a state, best fit first.
  std::vector<Extent> runs(Block::State state) const {
    std::vector<Extent> runs;
    for (i64 s = 0; s < std::ssize(segments); ++s) {
      for (i64 at = 0; at < std::ssize(segments[s]); ++at) {
        if (segments[s][at] != state) continue;
        if (at == 0 || segments[s][at - 1] != state)
          runs.emplace_back(0, s, s * kSegmentSpacing + at);
        ++std::get<0>(runs.back());
      }
    }
    std::ranges::sort(runs);
    return runs;
  }

  i64 reserved() const {
    i64 bytes = 0;
    for (const auto& segment : segments) bytes += std::ssize(segment);
    return bytes;
  }
};

std::vector<Extent> extents(const FreeSet& listed) {
  std::vector<Extent> extents;
  for (const FreeKey& key : listed) {
    extents.emplace_back(key.block->size, key.block->order, key.block->address);
  }
  return extents;
}

}  // namespace

int main() {
  i64 reused = 0, released = 0;
  for (current_seed = 0; current_seed < 100; ++current_seed) {
    Random random(current_seed);
    Outcome outcome;
    Heap heap(outcome, Detail::kTotals);
    Cache cache{0, 0, false};
    Bytes bytes;
    std::vector<Block*> in_use;
    i64 peak = 0;
    for (int step = 0; step < 300; ++step) {
      if (random.chance(0.5)) {
        const i64 size = 1 + random.below(20);
        const auto free = bytes.runs(Block::kFree);
        const auto expected = std::ranges::lower_bound(free, Extent{size, 0, 0});
        const auto fit = best_fit(cache.free, size);
        CHECK((fit == cache.free.end()) == (expected == free.end()));
        Block* block;
        if (expected == free.end()) {
          const i64 segment = std::ssize(bytes.segments), whole = size + random.below(40);
          block = heap.new_segment(cache, segment * kSegmentSpacing, whole, segment, false);
          heap.record(Action::kSegmentAlloc, cache, block->address, whole);
          bytes.segments.emplace_back(whole, Block::kFree);
        } else {
          block = heap.take(fit->block);
          CHECK(block->address == std::get<2>(*expected));
          ++reused;
        }
        if (block->size > size) heap.list(heap.split(block, size), Block::kFree);
        CHECK(block->size == size);
        bytes.set(*in_use.emplace_back(block), Block::kInUse);
      } else if (random.chance(0.1)) {
        heap.release_whole_segments(cache);
        for (auto& segment : bytes.segments) {
          if (std::ranges::count(segment, Block::kFree) != std::ssize(segment)) continue;
          released += !segment.empty();
          segment.clear();
        }
      } else if (!in_use.empty()) {
        std::swap(in_use[random.below(in_use.size())], in_use.back());
        const auto state = random.chance(0.15) ? Block::kUnmapped : Block::kFree;
        bytes.set(*in_use.back(), state);
        heap.list(in_use.back(), state);
        in_use.pop_back();
      }

      auto unmapped = bytes.runs(Block::kUnmapped);
      std::ranges::sort(unmapped, {}, [](const Extent& extent) { return std::get<2>(extent); });
      CHECK(extents(cache.free) == bytes.runs(Block::kFree));
      CHECK(extents(cache.unmapped) == unmapped);
      CHECK(heap.reserved == bytes.reserved());
      CHECK(outcome.peak_reserved == (peak = std::max(peak, bytes.reserved())));
    }
  }
  CHECK(reused > 1000 && released > 100);
}
