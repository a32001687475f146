// Lets Ctrl-C stop long loops without this code knowing about Python.
#pragma once

#include <chrono>
#include <exception>

#include "core/column.hpp"

namespace planner {

struct Interrupted : std::exception {};

// Set by the bindings. Returns true when the work should stop.
inline bool (*interrupt_requested)() = nullptr;

// Throws Interrupted after Ctrl-C. Costs one clock read; call it at least every 100 ms.
inline void poll_interrupt() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point next_question;
  const auto now = Clock::now();
  if (now < next_question) return;
  next_question = now + std::chrono::milliseconds(50);
  if (interrupt_requested && interrupt_requested()) throw Interrupted{};
}

// For loops whose iterations are too short to read the clock in each.
inline void poll_interrupt(i64 iteration) {
  if ((iteration & 4095) == 4095) poll_interrupt();
}

}  // namespace planner
