// Plays a workload against an allocator model.
#pragma once

#include <algorithm>
#include <utility>

#include "allocators/heap.hpp"
#include "core/interrupt.hpp"

namespace planner {

struct Ask {
  i64 size, cache;
  i64 driver_address = 0, driver_size = 0;
  bool retried = false;
};

// A Model has a `heap`, and
//   allocate(Ask, Limits)   a block, or null if the limits do not allow one
//   empty_pool(cache)       releases what it can of the pool that this cache belongs to
//   release_segment(cache, size, address)
template <typename Model>
class Simulation {
 public:
  // `held` has a block for each request that the model's starting state already serves.
  Simulation(Model& model, const Workload& workload, Limits limits, Detail detail, Outcome& outcome,
             std::vector<Block*> held)
      : model_(model),
        workload_(workload),
        limits_(limits),
        detail_(detail),
        outcome_(outcome),
        held_(std::move(held)) {
    const Requests& requests = workload.requests;
    held_.resize(requests.size.size());
    for (i64 request = 0; request < std::ssize(held_); ++request) {
      if (requests.free_requested[request] < requests.end[request]) delayed_.push_back(request);
    }
    std::ranges::stable_sort(delayed_, {}, [&](i64 r) { return -requests.free_requested[r]; });
    model.heap.wait_for_streams = [this] { finish_delayed_frees(); };
    if (detail == Detail::kEverything) {
      outcome.address.resize(held_.size());
      outcome.block_size.resize(held_.size());
    }
  }

  void run() {
    const Requests& requests = workload_.requests;
    for (i64 step = 0; step < workload_.order.size() && !stopped(); ++step) {
      poll_interrupt(step);
      const i64 code = workload_.order[step], request = std::max(code, ~code);
      const i64 time = code < 0 ? requests.end[request] : requests.start[request];
      obey_commands_until(time);
      model_.heap.time = time;
      Block*& block = held_[request];
      if (code < 0) {
        free(request);
        continue;
      }
      if (!block) {
        block = serve({requests.size[request], requests.cache[request],
                       requests.driver_address[request], requests.driver_size[request],
                       requests.retried[request] != 0});
      }
      if (detail_ == Detail::kEverything) {
        outcome_.address[request] = block->address;
        outcome_.block_size[request] = block->size;
      }
    }
    if (!stopped()) obey_commands_until(kForever);
  }

 private:
  bool stopped() const {
    return detail_ == Detail::kUntilFailure && outcome_.failure_time != kUnset;
  }

  void free(i64 request) {
    if (held_[request]) model_.heap.list(std::exchange(held_[request], nullptr), Block::kFree);
  }

  void finish_delayed_frees() {
    const Column& asked = workload_.requests.free_requested;
    for (; !delayed_.empty() && asked[delayed_.back()] < model_.heap.time; delayed_.pop_back()) {
      free(delayed_.back());
    }
  }

  // A request that fails is served beyond the limits, so that the peak shows what the run needs.
  Block* serve(const Ask& ask) {
    if (Block* block = model_.allocate(ask, limits_)) return block;
    if (outcome_.failure_time == kUnset) {
      outcome_.failure_time = model_.heap.time;
      outcome_.failure_size = ask.size;
      if (detail_ == Detail::kEverything) {
        outcome_.events.push_back({model_.heap.time, static_cast<i64>(Action::kOutOfMemory), 0,
                                   ask.size, workload_.caches.stream[ask.cache],
                                   workload_.caches.pool[ask.cache], kNone, kNone, false});
      }
    }
    poll_interrupt();
    return model_.allocate(ask, Limits{});
  }

  void obey_commands_until(i64 time) {
    const Commands& commands = workload_.commands;
    for (i64& next = next_command_; next < commands.time.size() && commands.time[next] <= time;
         ++next) {
      poll_interrupt();
      model_.heap.time = commands.time[next];
      const i64 cache = commands.cache[next], size = commands.size[next];
      if (commands.kind[next] == Commands::kEmptyPool) {
        model_.empty_pool(cache);
      } else if (commands.kind[next] == Commands::kReleaseSegment) {
        model_.release_segment(cache, size, commands.address[next]);
      } else if (size > 0) {
        model_.heap.list(serve({size, cache}), Block::kFree);
      }
    }
  }

  Model& model_;
  const Workload& workload_;
  Limits limits_;
  Detail detail_;
  Outcome& outcome_;
  std::vector<Block*> held_;
  std::vector<i64> delayed_;  // the latest to be freed comes first
  i64 next_command_ = 0;
};

}  // namespace planner
