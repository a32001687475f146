#include "recompute/checkpoint.hpp"

#include <numeric>

#include "core/interrupt.hpp"

namespace planner {
namespace {

struct Segment {
  int begin, end;         // operators
  int stage = kNone;      // where it is run again, if at all
  i64 dropped_bytes = 0;  // what that saves at the peak
  std::vector<int> repeats = {};
};

// One rise and fall of memory: a training step. A trace may hold several.
struct Hill {
  int begin, turn;  // its first operator, and the one at which it peaks
};

std::vector<Hill> find_hills(const std::vector<i64>& loads) {
  const auto [low, high] = std::ranges::minmax(loads);
  const i64 quarter = (high - low) / 4;
  const int shortest = std::max<int>(32, loads.size() / 64);
  std::vector<Hill> hills = {{0, 0}};
  int valley = kNone;
  for (int op = 0; op < std::ssize(loads); ++op) {
    const Hill hill = hills.back();
    if (loads[op] <= low + quarter && loads[hill.turn] > high - 2 * quarter &&
        hill.turn - hill.begin >= shortest) {
      if (valley == kNone || loads[op] <= loads[valley]) valley = op;
    } else if (valley != kNone && loads[op] > high - 2 * quarter) {
      hills.push_back({std::exchange(valley, kNone), op});
    } else if (loads[op] > loads[hill.turn]) {
      hills.back().turn = op;
    }
  }
  return hills;
}

// The operators of a hill up to its peak.
class ForwardPass {
 public:
  ForwardPass(const StorageGraph& graph, Hill hill)
      : graph_(graph),
        begin_(hill.begin),
        turn_(hill.turn),
        last_forward_(graph.storages.size(), kNone),
        first_backward_(graph.storages.size(), kNone),
        saved_before_(turn_ + 2),
        crossing_(turn_ + 2) {
    for (int op = 0; op <= graph.finish(); ++op) {
      for (const auto& read : graph.reads(op)) {
        if (op <= turn_) last_forward_[read.storage] = op;
        if (op > turn_ && first_backward_[read.storage] == kNone)
          first_backward_[read.storage] = op;
      }
    }
    for (int op = begin_; op <= turn_; ++op) {
      saved_before_[op + 1] = saved_before_[op];
      for (int s : graph.writes(op)) {
        const i64 size = graph.storages[s].size;
        if (first_backward_[s] != kNone) saved_before_[op + 1] += size;
        if (last_forward_[s] != kNone)
          crossing_[op + 1] += size, crossing_[last_forward_[s] + 1] -= size;
      }
    }
    std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
  }

  i64 saved_bytes() const { return saved_before_.back(); }

  // Every segment but the last, which is never run again. Each ends where the fewest bytes cross,
  // among the places at which it saves from half to all of `bytes`.
  std::vector<Segment> segments(i64 bytes) const {
    std::vector<Segment> segments;
    std::vector<char> wanted(graph_.storages.size());
    for (int begin = begin_; saved_bytes() - saved_before_[begin] > bytes && begin < turn_;) {
      const auto saved = [&](int end) { return saved_before_[end] - saved_before_[begin]; };
      int end = begin + 1;
      for (int later = end + 1; later <= turn_ && saved(later) <= bytes; ++later) {
        if (2 * saved(end) < bytes || crossing_[later] <= crossing_[end]) end = later;
      }
      segments.push_back(segment(begin, end, wanted));
      begin = end;
    }
    return segments;
  }

 private:
  Segment segment(int begin, int end, std::vector<char>& wanted) const {
    Segment segment{begin, end};
    const auto inner = [&](int s) { return last_forward_[s] < end; };
    const auto droppable = [&](int s) {
      return inner(s) && first_backward_[s] != kNone &&
             graph_.can_repeat(graph_.storages[s].producer, first_backward_[s]);
    };
    for (int op = begin; op < end; ++op) {
      for (int s : graph_.writes(op)) {
        if (!droppable(s)) continue;
        wanted[s] = true;
        segment.dropped_bytes += graph_.storages[s].size;
        if (segment.stage == kNone || first_backward_[s] < segment.stage)
          segment.stage = first_backward_[s];
      }
    }
    for (int op = end - 1; op >= begin; --op) {
      if (!graph_.can_repeat(op, segment.stage)) continue;
      if (std::ranges::none_of(graph_.writes(op), [&](int s) { return wanted[s]; })) continue;
      segment.repeats.push_back(op);
      for (const auto& read : graph_.reads(op)) wanted[read.storage] |= inner(read.storage);
    }
    std::ranges::reverse(segment.repeats);
    return segment;
  }

  const StorageGraph& graph_;
  int begin_, turn_;
  std::vector<int> last_forward_, first_backward_;  // reads of each storage
  std::vector<i64>
      saved_before_;           // bytes that the operators before each make for the backward pass
  std::vector<i64> crossing_;  // bytes made before each operator that the forward pass still reads
};

std::vector<int> rerunning(const StorageGraph& graph, std::span<const Segment> segments) {
  std::vector<const Segment*> due;
  for (const Segment& segment : segments) {
    if (segment.stage != kNone) due.push_back(&segment);
  }
  std::ranges::stable_sort(due, {}, &Segment::stage);
  std::vector<int> steps;
  auto next = due.begin();
  for (int op = 0; op <= graph.finish(); ++op) {
    for (; next != due.end() && (*next)->stage == op; ++next) {
      steps.insert(steps.end(), (*next)->repeats.begin(), (*next)->repeats.end());
    }
    steps.push_back(op);
  }
  return steps;
}

}  // namespace

Candidate checkpoint(const StorageGraph& graph, i64 budget, i64 segment_bytes) {
  Candidate best{graph.recorded_steps(), 0, 0};
  const std::vector<i64> loads = graph.loads(best.steps);
  best.peak = std::ranges::max(loads);
  if (best.peak <= budget) return best;
  std::vector<std::pair<ForwardPass, i64>> passes;  // each with its peak
  i64 most_saved = 0;
  for (const Hill& hill : find_hills(loads)) {
    if (loads[hill.turn] <= budget) continue;
    passes.emplace_back(ForwardPass(graph, hill), loads[hill.turn]);
    most_saved = std::max(most_saved, passes.back().first.saved_bytes());
  }

  const auto consider = [&](std::span<const Segment> segments) {
    poll_interrupt();
    Candidate candidate = measured(graph, rerunning(graph, segments));
    const bool fits = candidate.peak <= budget;
    if (candidate.rank(budget) < best.rank(budget)) best = std::move(candidate);
    return fits;
  };
  // First only as many leading segments as the peak calls for, then all of them.
  const auto try_size = [&](i64 bytes) {
    std::vector<Segment> leading, all;
    for (const auto& [forward, peak] : passes) {
      i64 load = peak;
      for (Segment& segment : forward.segments(bytes)) {
        if (load > budget) leading.push_back(segment);
        load -= segment.dropped_bytes;
        all.push_back(std::move(segment));
      }
    }
    if (!consider(leading) && leading.size() < all.size()) consider(all);
  };

  if (segment_bytes) {
    try_size(segment_bytes);
    return best;
  }
  // The least memory needs about sqrt(n) segments, so the sizes tried end a little past that.
  for (i64 parts = 2; parts * parts <= 16 * graph.finish(); parts += (parts + 3) / 4) {
    try_size((most_saved + parts - 1) / parts);
  }
  return best;
}

}  // namespace planner
