// What a PyTorch memory snapshot says, as plain records.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "snapshot/pickle.hpp"
#include "snapshot/segment_map.hpp"

namespace planner {

// The first five are numbered as planner.core.history.Action is.
enum class Action : std::int8_t {
  kSegmentAlloc,
  kSegmentFree,
  kSegmentMap,
  kSegmentUnmap,
  kOutOfMemory,
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kOther,
};

struct Entry {
  i64 address = 0;  // for kOutOfMemory, the device's free bytes or kNone
  i64 size = 0, stream = 0;
  i64 call = kNone;  // entries that one call into the allocator made share their list of frames
  std::int32_t pool = kNone, stack = kNone;
  Action action = Action::kOther;
};

struct FinalBlock {
  i64 address, size, requested, stream, pool, stack;
  bool pending;
};

struct DeviceContents {
  std::vector<Entry> entries;
  std::vector<Segment> segments;   // when the snapshot was taken
  std::vector<FinalBlock> blocks;  // those in use then
};

struct Frame {
  std::string file, function;
  i64 line;
};

struct SnapshotContents {
  std::map<i64, DeviceContents> devices;
  std::vector<Frame> frames;
  std::vector<i64> stack_offsets{0}, stack_frames;
  std::vector<std::array<i64, 2>> pool_ids{{0, 0}};
  std::map<std::string, std::string> settings;  // a nested key is "outer.inner"
};

// Every fault in the data is a std::invalid_argument that names its place.
class SnapshotParser {
 public:
  explicit SnapshotParser(i64 memory_limit);
  void feed(const char* data, std::size_t size) { pickle_.feed({data, size}); }
  SnapshotContents finish();

 private:
  Pickle pickle_;
};

}  // namespace planner
