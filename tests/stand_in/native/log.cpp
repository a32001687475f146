#include "log.hpp"

#include <atomic>
#include <mutex>
#include <vector>

namespace {

std::atomic<bool> logging;
std::mutex mutex;
std::vector<Entry> entries;

}  // namespace

bool is_logging() { return logging; }

void note(const Entry& entry) {
  if (!logging) return;
  std::lock_guard guard(mutex);
  entries.push_back(entry);
}

extern "C" {

void stand_in_start_log() {
  entries.clear();
  logging = true;
}

void stand_in_note(const Entry* entry) { note(*entry); }

size_t stand_in_stop_log(const Entry** first) {
  logging = false;
  std::lock_guard guard(mutex);
  *first = entries.data();
  return entries.size();
}
}
