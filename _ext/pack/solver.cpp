#include "pack/solver.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <unordered_map>

#include "pack/capacities.hpp"
#include "pack/long_lived.hpp"
#include "pack/parts.hpp"
#include "pack/passes.hpp"
#include "pack/repair.hpp"

namespace planner::packing {
namespace {

constexpr i32 kLongInstance = 20'000;   // boxes
constexpr i32 kHugeInstance = 200'000;  // boxes
constexpr double kNegligibleGap = 0.0005;
constexpr double kGapWorthFullEffort = 0.0025;
constexpr double kLeastShareOfEffort = 0.2;

// One shape of part, with every place where it occurs: repeated steps are solved once.
class Piece {
 public:
  Piece(Instance shape, Meter& meter) : instance(std::move(shape)), meter_(meter) {
    best.lower_bound = instance.lower_bound();
  }

  void add(const Part& part) {
    parts.push_back(part);
    base_ = std::max(base_, part.base);
  }
  i64 top() const { return base_ + best.arena; }
  i64 lower_bound() const { return base_ + best.lower_bound; }

  void try_long_lived_first(i64 goal, i64 work) {
    if (auto offsets = pack_above_long_lived(instance, goal - base_, work, meter_)) {
      best.keep_if_smaller(instance, std::move(*offsets));
    }
  }

  // The first pass is made whatever the time, since there is no layout without it.
  void make_quick_passes(i64 goal) {
    if (best.arena <= goal - base_) return;
    passes_ = std::make_unique<Passes>(instance, meter_);
    do {
      passes_->improve(best, goal - base_, kForever);
    } while (top() > goal && passes_->has_quick_pass() && !meter_.past(kForever));
    if (top() <= goal) passes_.reset();
  }

  // Returns false if no method is left to try.
  bool improve(i64 goal, i64 limit, bool may_repair) {
    goal -= base_;
    if (passes_ && passes_->has_pass()) {
      passes_->improve(best, goal, limit);
      return true;
    }
    passes_.reset();
    if (may_repair && !repair_) repair_ = std::make_unique<Repair>(instance, meter_, best, goal);
    if (repair_ && repair_->is_worthwhile()) {
      repair_->improve(best, goal, limit);
      return true;
    }
    if (!Search::can_hold(instance)) return false;
    // A core may be solved again, and should then be searched differently.
    if (!capacities_)
      capacities_ = std::make_unique<CapacitySearch>(instance, meter_, meter_.spent());
    capacities_->improve(best, goal, limit);
    return true;
  }

  const Instance instance;
  std::vector<Part> parts;
  Layout best;

 private:
  Meter& meter_;
  i64 base_ = 0;
  std::unique_ptr<Passes> passes_;
  std::unique_ptr<Repair> repair_;
  std::unique_ptr<CapacitySearch> capacities_;
};

using Pieces = std::vector<std::unique_ptr<Piece>>;

u64 fingerprint(const Instance& instance) {
  u64 hash = 0;
  for (const Box& box : instance.boxes) {
    for (u64 field : {i64{box.start}, i64{box.end}, box.size}) {
      hash = (hash ^ hash >> 29 ^ field) * 0x9E3779B97F4A7C15;
    }
  }
  return hash;
}

Pieces distinct_pieces(const Instance& instance, const std::vector<Part>& parts, Meter& meter) {
  Pieces pieces;
  std::unordered_map<u64, Piece*> by_fingerprint;
  for (const Part& part : parts) {
    Instance shape = extract(instance, part);
    Piece*& piece = by_fingerprint[fingerprint(shape)];
    if (!piece || piece->instance != shape) {
      piece = pieces.emplace_back(std::make_unique<Piece>(std::move(shape), meter)).get();
    }
    piece->add(part);
    meter.spend(20 * part.count);
  }
  return pieces;
}

// The less there is to gain, the less work it is worth, unless a caller's target depends on it.
i64 work_worth_doing(const Task& task, i64 arena, i64 lower_bound) {
  if (task.scope != Scope::kWhole || task.target >= lower_bound) return task.work;
  const double gap = static_cast<double>(arena - lower_bound) / static_cast<double>(lower_bound);
  const double share = std::clamp(std::sqrt(gap / kGapWorthFullEffort), kLeastShareOfEffort, 1.0);
  return static_cast<i64>(share * static_cast<double>(task.work));
}

// Always works on the highest piece, since only that one can lower the arena.
void improve_highest(Pieces& pieces, const Task& task, i64& lower_bound, Meter& meter) {
  const auto top = [](const auto& piece) { return piece->top(); };
  const i64 began = meter.spent();
  std::ranges::make_heap(pieces, {}, top);
  for (bool more = !pieces.empty(); more;) {
    const i64 arena = pieces.front()->top(), goal = std::max(task.target, lower_bound);
    const i64 limit = began + work_worth_doing(task, arena, lower_bound);
    if (arena <= goal || meter.past(limit)) break;
    std::ranges::pop_heap(pieces, {}, top);
    more = pieces.back()->improve(goal, limit, task.scope != Scope::kCore);
    lower_bound = std::max(lower_bound, pieces.back()->lower_bound());
    std::ranges::push_heap(pieces, {}, top);
  }
}

}  // namespace

Layout solve(Instance instance, const Task& task, Meter& meter) {
  const i32 all_boxes = instance.count();
  Layout layout{Offsets(all_boxes), kForever, instance.lower_bound()};
  Pieces pieces = distinct_pieces(instance, peel_and_split(instance, layout.offsets), meter);
  instance = {};

  // On a huge instance, one more pass takes longer than the last sliver is worth.
  i64 good_enough = layout.lower_bound;
  if (all_boxes > kHugeInstance && task.target < layout.lower_bound) {
    good_enough += static_cast<i64>(kNegligibleGap * static_cast<double>(good_enough));
  }
  good_enough = std::max(good_enough, task.target);
  for (auto& piece : pieces) {
    const i32 boxes = piece->instance.count();
    if (task.scope == Scope::kWhole && boxes > kLongInstance) {
      piece->try_long_lived_first(good_enough, task.work / all_boxes * boxes);
    }
    piece->make_quick_passes(good_enough);
  }
  improve_highest(pieces, task, layout.lower_bound, meter);

  layout.arena = layout.lower_bound;  // peeled boxes leave no gap, so they stay below it
  for (const auto& piece : pieces) {
    layout.arena = std::max(layout.arena, piece->top());
    for (const auto [first, count, base] : piece->parts) {
      for (i32 box = 0; box < count; ++box) {
        layout.offsets[first + box] = base + piece->best.offsets[box];
      }
    }
  }
  return layout;
}

}  // namespace planner::packing
