#include "snapshot/recording.hpp"

#include <algorithm>
#include <functional>
#include <memory_resource>
#include <span>
#include <unordered_map>

#include "core/interrupt.hpp"

namespace planner {
namespace {

struct Life {
  i64 address, size, stream, pool, stack;
  i64 start = 0, end = kNone, free_requested = kNone, block_size = 0;
};

bool is_release(Action action) {
  return action == Action::kSegmentFree || action == Action::kSegmentUnmap;
}

class Rebuilder {
 public:
  Rebuilder(const DeviceContents& device, std::span<const Entry> entries)
      : device_(device), entries_(entries) {
    recording_.finish = std::ssize(entries) + 1;
    for (const Segment& segment : device.segments) segments_.add(segment);
  }

  Recording rebuild() {
    lives_.reserve(std::ranges::count(entries_, Action::kAlloc, &Entry::action));
    for (i64 time = 1; time < recording_.finish; ++time) {
      poll_interrupt(time);
      follow(entries_[time - 1], time);
    }
    join_final_state();
    undo_segment_events();
    mark_forced_releases();
    std::ranges::sort(earlier_, {}, &Life::address);
    for (Life& life : earlier_) adopt_segment(life);
    recording_.initial_segments = segments_.segments();
    tabulate();
    return std::move(recording_);
  }

 private:
  // Blocks from before the recording are numbered from -1 downwards.
  Life& life(i64 number) { return number < 0 ? earlier_[~number] : lives_[number]; }

  void follow(const Entry& entry, i64 time) {
    if (entry.action == Action::kOther) return;
    if (entry.action < Action::kAlloc) {
      const bool failed = entry.action == Action::kOutOfMemory;
      recording_.events.push_back({time, static_cast<i64>(entry.action), failed ? 0 : entry.address,
                                   entry.size, entry.stream, entry.pool, entry.stack,
                                   failed ? entry.address : kNone, false});
      return;
    }
    const Life seen{entry.address, entry.size, entry.stream, entry.pool, entry.stack};
    const auto [latest, first_mention] =
        latest_at_.try_emplace(entry.address, ~std::ssize(earlier_));
    if (entry.action == Action::kAlloc) {
      if (!first_mention) end_unreported(life(latest->second), time);
      latest->second = std::ssize(lives_);
      lives_.emplace_back(seen).start = time;
      return;
    }
    if (first_mention) earlier_.push_back(seen);
    Life& freed = life(latest->second);
    if (freed.end != kNone) {
      ++recording_.other_contradictions;
    } else if (entry.action == Action::kFreeCompleted) {
      freed.end = time;
    } else {
      freed.free_requested = time;
    }
  }

  // A recorder can be told to skip either half of a free.
  void end_unreported(Life& life, i64 time) {
    if (life.end != kNone) return;
    life.end = life.free_requested == kNone ? time : life.free_requested;
    if (life.free_requested == kNone) {
      ++recording_.unfreed_blocks;
      recording_.unfreed_bytes += life.size;
    }
  }

  void join_final_state() {
    for (const FinalBlock& block : device_.blocks) {
      const auto [latest, unmentioned] =
          latest_at_.try_emplace(block.address, ~std::ssize(earlier_));
      if (unmentioned) {
        earlier_.push_back({block.address, block.requested, block.stream, block.pool, block.stack});
        if (block.pending) earlier_.back().free_requested = 0;
      }
      Life& held = life(latest->second);
      if (held.end != kNone || held.size > block.size) {
        ++recording_.other_contradictions;
        if (held.end != kNone) continue;
      }
      held.end = recording_.finish;
      held.block_size = std::max(block.size, held.size);
      if (held.stack == kNone) held.stack = block.stack;
    }
    for (const auto& [address, number] : latest_at_) {
      Life& left = life(number);
      if (left.end == kNone && left.free_requested == kNone && !segments_.containing(address)) {
        ++recording_.other_contradictions;
        left.end = recording_.finish;
      }
      end_unreported(left, recording_.finish);
    }
  }

  // Walks back from the final state. Older files name a pool only there, so entries take theirs
  // from the segment that they fall in.
  void undo_segment_events() {
    const bool pooled = std::ranges::any_of(device_.segments, &Segment::pool);
    auto life = lives_.rbegin();
    for (auto event = recording_.events.rbegin();; ++event) {
      const i64 time = event == recording_.events.rend() ? 0 : event->time;
      for (; life != lives_.rend() && life->start > time; ++life) {
        if (pooled || guessed_ranges_) adopt_segment(*life);
      }
      if (time == 0) return;
      poll_interrupt(event - recording_.events.rbegin());
      undo(*event);
    }
  }

  void undo(Recording::Event& event) {
    const Action action = static_cast<Action>(event.action);
    if (is_release(action)) {
      const bool expandable = action == Action::kSegmentUnmap;
      const bool small = expandable ? event.size % (20 * kMiB) != 0 : event.size == 2 * kMiB;
      guessed_ranges_ |= expandable;
      segments_.add({event.address, event.size, event.stream, std::max<i64>(event.pool, 0), small,
                     expandable});
    }
    if (event.pool == kNone) {
      const Segment* segment = segments_.containing(event.address);
      event.pool = segment ? segment->pool : 0;
    }
    if (action == Action::kSegmentAlloc || action == Action::kSegmentMap) {
      recording_.other_contradictions += segments_.remove(event.address, event.size) != event.size;
    }
  }

  void adopt_segment(Life& life) {
    Segment* segment = segments_.containing(life.address);
    if (!segment) return;
    if (life.pool == kNone) life.pool = segment->pool;
    if (segment->expandable) segment->small = life.size <= kMiB;
  }

  // A release is forced if a request made it, as against a call to empty_cache.
  void mark_forced_releases() {
    const Entry* request = nullptr;
    auto event = recording_.events.rbegin();
    for (auto entry = entries_.rbegin(); event != recording_.events.rend(); ++entry) {
      if (entry->action == Action::kAlloc || entry->action == Action::kOutOfMemory) {
        request = &*entry;
      } else if (entry->action == Action::kFreeRequested) {
        request = nullptr;
      } else if (request && is_release(entry->action)) {
        event->forced = request->action == Action::kOutOfMemory
                            ? entry->stack == request->stack
                            : entry->call != kNone && entry->call == request->call;
      }
      if (entry->action < Action::kAlloc) ++event;
    }
  }

  void tabulate() {
    const auto fill = [&](std::vector<i64>& column, auto value_of) {
      column.reserve(earlier_.size() + lives_.size());
      for (const auto* part : {&earlier_, &lives_}) {
        for (const Life& life : *part) column.push_back(std::invoke(value_of, life));
      }
    };
    fill(recording_.size, &Life::size);
    fill(recording_.start, &Life::start);
    fill(recording_.end, &Life::end);
    fill(recording_.stream, &Life::stream);
    fill(recording_.pool, [](const Life& life) { return std::max<i64>(life.pool, 0); });
    fill(recording_.address, &Life::address);
    fill(recording_.block_size, &Life::block_size);
    fill(recording_.stack, &Life::stack);
    fill(recording_.free_requested, [](const Life& life) {
      return life.free_requested == kNone ? life.end : life.free_requested;
    });
  }

  const DeviceContents& device_;
  std::span<const Entry> entries_;
  std::vector<Life> earlier_, lives_;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<i64, i64> latest_at_{&arena_};
  SegmentMap segments_;
  bool guessed_ranges_ = false;  // an unmap does not say whether its range was for small blocks
  Recording recording_;
};

}  // namespace

std::vector<Segment> segments_after(std::span<const Segment> initial,
                                    std::span<const Recording::Event> events) {
  SegmentMap held;
  for (const Segment& segment : initial) held.add(segment);
  for (const Recording::Event& event : events) {
    poll_interrupt(&event - events.data());
    const Action action = static_cast<Action>(event.action);
    if (is_release(action)) {
      held.remove(event.address, event.size);
    } else if (action != Action::kOutOfMemory) {
      held.add({event.address, event.size, event.stream, event.pool, event.size == 2 * kMiB,
                action == Action::kSegmentMap});
    }
  }
  return held.segments();
}

Recording rebuild(const DeviceContents& device, bool use_entries) {
  return Rebuilder(device, std::span(device.entries).first(use_entries ? device.entries.size() : 0))
      .rebuild();
}

}  // namespace planner
