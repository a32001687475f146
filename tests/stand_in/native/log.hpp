// What was asked of each stream, in the order in which the host asked. log.py reads it.
#pragma once

#include <cstdint>

enum class Kind : int64_t { read, write, record, wait, sync_event, sync_stream, sync_device };

// Python gives the names of kernels the numbers that follow.
enum Label : int64_t { no_label, fetch, send, copy, fill };

struct Entry {
  Kind kind;
  const void* stream;
  const void* subject;  // an address or an event
  uint64_t size = 0;
  int64_t label = no_label;
};

bool is_logging();
void note(const Entry& entry);
