#include "snapshot/contents.hpp"

#include <charconv>
#include <cmath>
#include <stdexcept>

#include "core/interrupt.hpp"

namespace planner {
namespace {

// clang-format off
enum Word {
  kSegmentAlloc, kSegmentFree, kSegmentMap, kSegmentUnmap, kOom, kAlloc, kFreeRequested,
  kFreeCompleted, kFree, kInactive, kActiveAllocated, kSmall,
  kAction, kAddr, kSize, kStream, kFrames, kPoolId, kDeviceFree, kFilename, kLine, kName,
  kDevice, kAddress, kTotalSize, kSegmentType, kSegmentPoolId, kIsExpandable, kBlocks,
  kRequestedSize, kState, kHistory, kRealSize, kSegments, kDeviceTraces, kAllocatorSettings,
  kWords,
};
constexpr std::array<std::string_view, kWords> kVocabulary = {
  "segment_alloc", "segment_free", "segment_map", "segment_unmap", "oom", "alloc", "free_requested",
  "free_completed", "free", "inactive", "active_allocated", "small",
  "action", "addr", "size", "stream", "frames", "pool_id", "device_free", "filename", "line", "name",
  "device", "address", "total_size", "segment_type", "segment_pool_id", "is_expandable", "blocks",
  "requested_size", "state", "history", "real_size", "segments", "device_traces",
  "allocator_settings",
};
// clang-format on

constexpr std::size_t kMaxFields = 256;
constexpr i64 kMaxDevices = 1024;
constexpr i64 kMaxSegmentBytes = i64{1} << 40;  // nearer to zero, a negative address is a fault
constexpr i64 kMaxTotalBytes = i64{1} << 60;

// A dictionary's values, by the words that we know.
using Fields = std::array<Value, kWords>;

bool is(Value value, Word word) { return value == Value(Value::kText, word); }

class Walker {
 public:
  explicit Walker(Pickle& pickle) : pickle_(pickle), visits_left_(4 * pickle.items_read() + 4096) {}

  SnapshotContents walk() {
    const Value root = pickle_.root();
    Fields top{};
    if (root.type() == Value::kDict) top = fields(root);
    if (root.type() == Value::kList) top[kSegments] = root;  // as memory_snapshot() returns it
    if (top[kSegments] == Value() && top[kDeviceTraces] == Value()) {
      fail("this pickle is not a PyTorch memory snapshot: it has no segments or device_traces");
    }
    for_each(top[kSegments], "segments", [&](Value segment) { read_segment(fields(segment)); });
    for_each(top[kDeviceTraces], "device_traces", [&](Value trace) { read_trace(trace); });
    read_settings(top[kAllocatorSettings], "");
    return std::move(contents_);
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    std::string where;
    for (const auto& [name, index] : place_) {
      where += (where.empty() || !*name ? "" : ".") + std::string(name);
      if (index != kNone) where += "[" + std::to_string(index) + "]";
    }
    throw std::invalid_argument(where.empty() ? cause : where + ": " + cause);
  }

  // Shared references let a small pickle describe an endless walk, so visits are counted.
  template <typename Visit>
  void for_each(Value list, const char* name, Visit visit) {
    if (list == Value()) return;
    place_.emplace_back(name, kNone);
    if (list.type() != Value::kList) fail("expected a list");
    const Values items = pickle_.items(list);
    visits_left_ -= std::ssize(items);
    if (visits_left_ < 0) fail("shared references expand it past the limit for its size");
    for (Value item : items) {
      ++place_.back().second;
      poll_interrupt(++visits_);
      visit(item);
    }
    place_.pop_back();
  }

  Values pairs(Value dict) const {
    if (dict.type() != Value::kDict) fail("expected a dictionary");
    const Values items = pickle_.items(dict);
    if (items.size() > 2 * kMaxFields) fail("it has more fields than the limit of 256");
    return items;
  }

  Fields fields(Value dict) const {
    Fields found{};
    const Values items = pairs(dict);
    for (std::size_t at = 0; at < items.size(); at += 2) {
      const Value key = items[at];
      if (key.type() == Value::kText && key.payload() < kWords)
        found[key.payload()] = items[at + 1];
    }
    return found;
  }

  // Without a fallback the field is required.
  i64 count(const Fields& from, Word word, i64 fallback = kUnset) const {
    const Value value = from[word];
    if (value.type() == Value::kInteger && value.payload() >= 0) return value.payload();
    if (value == Value() && fallback != kUnset) return fallback;
    if (value.type() == Value::kReal) {
      const double real = pickle_.real(value);
      if (real >= 0 && real < 0x1p53 && real == std::floor(real)) return static_cast<i64>(real);
    }
    const std::string name(kVocabulary[word]);
    if (value == Value()) fail(name + " is missing");
    if (value.type() == Value::kHuge || value.type() == Value::kTopBit) {
      fail(name + " overflows: it is beyond the limit of 2^60");
    }
    if (value.type() != Value::kInteger) fail(name + " is not a whole number");
    fail(name + " " + std::to_string(value.payload()) + " is negative");
  }

  // Intel's GPUs have addresses with the top bit set, which are written unsigned or as negative
  // numbers. No device has 2^60 bytes, so the low 60 bits tell its addresses apart and in order.
  i64 pointer(const Fields& from, Word word, i64 fallback = kUnset) const {
    const Value value = from[word];
    const bool wrapped = value.type() == Value::kInteger && value.payload() < -kMaxSegmentBytes;
    if (wrapped || value.type() == Value::kTopBit) return value.payload() & kLow60Bits;
    return count(from, word, fallback);
  }

  // Keeps every later sum of sizes within 64 bits.
  i64 counted(i64 size) {
    total_bytes_ += size;
    if (total_bytes_ > kMaxTotalBytes) fail("the sum of sizes overflows here: it is above 1 EiB");
    return size;
  }

  std::string text(Value value) {
    if (value.type() != Value::kText) return "";
    pickle_.charge(2 * std::ssize(pickle_.text(value)) + 128);
    return std::string(pickle_.text(value));
  }

  DeviceContents& device(i64 index) {
    if (index >= kMaxDevices) fail("it has more devices than the limit of 1024");
    return contents_.devices[index];
  }

  i64 pool(Value id, i64 fallback) {
    if (id.type() != Value::kList || pickle_.items(id).size() != 2) return fallback;
    const Values halves = pickle_.items(id);
    const std::array<i64, 2> key{halves[0].payload(), halves[1].payload()};
    const auto [found, added] = pools_.try_emplace(key, std::ssize(contents_.pool_ids));
    if (added) contents_.pool_ids.push_back(key);
    return found->second;
  }

  i64 frame(Value dict) {
    if (const auto known = frame_of_dict_.find(dict.payload());
        dict.type() == Value::kDict && known != frame_of_dict_.end()) {
      return known->second;
    }
    const Fields from = fields(dict);
    const i64 line = from[kLine].type() == Value::kInteger ? from[kLine].payload() : 0;
    const auto [found, added] = frames_.try_emplace(
        {from[kFilename].payload(), from[kName].payload(), line}, std::ssize(contents_.frames));
    if (added) {
      contents_.frames.push_back(
          {text(from[kFilename]), text(from[kName]), std::max<i64>(line, 0)});
      frame_of_dict_.emplace(dict.payload(), found->second);
    }
    return found->second;
  }

  i64 stack(Value list) {
    if (list == Value()) return kNone;
    if (list.type() != Value::kList) fail("frames is not a list");
    const Values items = pickle_.items(list);
    if (items.empty()) return kNone;
    const auto [known, unseen] = stack_of_items_.try_emplace(items.data());
    if (!unseen) return known->second;
    std::vector<i64> frames;
    for_each(list, "frames", [&](Value dict) { frames.push_back(frame(dict)); });
    const auto [found, added] =
        stacks_.try_emplace(std::string(bytes_of<i64>(frames)), std::ssize(stacks_));
    if (added) {
      pickle_.charge(3 * std::ssize(found->first));
      contents_.stack_frames.insert(contents_.stack_frames.end(), frames.begin(), frames.end());
      contents_.stack_offsets.push_back(std::ssize(contents_.stack_frames));
    }
    return known->second = found->second;
  }

  void read_segment(const Fields& from) {
    pickle_.charge(4 * sizeof(Segment));
    DeviceContents& owner = device(count(from, kDevice, 0));
    const Segment segment{.address = pointer(from, kAddress),
                          .size = counted(count(from, kTotalSize)),
                          .stream = pointer(from, kStream, 0),
                          .pool = pool(from[kSegmentPoolId], 0),
                          .small = is(from[kSegmentType], kSmall),
                          .expandable = from[kIsExpandable] == Value(Value::kInteger, 1)};
    owner.segments.push_back(segment);
    i64 address = segment.address;
    for_each(from[kBlocks], "blocks", [&](Value dict) {
      Fields block = fields(dict);
      address = pointer(block, kAddress, address);
      const i64 size = counted(count(block, kSize));
      if (block[kState].type() != Value::kText) fail("state is missing");
      if (!is(block[kState], kInactive)) {
        pickle_.charge(4 * sizeof(FinalBlock));
        take_from_history(block);
        owner.blocks.push_back({address, size, counted(count(block, kRequestedSize, size)),
                                segment.stream, segment.pool, stack(block[kFrames]),
                                !is(block[kState], kActiveAllocated)});
      }
      address += size;
    });
  }

  // The oldest files keep a block's request and frames one level down.
  void take_from_history(Fields& block) const {
    if (block[kHistory].type() != Value::kList || pickle_.items(block[kHistory]).empty()) return;
    const Fields latest = fields(pickle_.items(block[kHistory])[0]);
    if (block[kFrames] == Value()) block[kFrames] = latest[kFrames];
    if (block[kRequestedSize] == Value()) block[kRequestedSize] = latest[kRealSize];
  }

  void read_trace(Value list) {
    std::vector<Entry>& entries = device(place_.back().second).entries;
    if (list.type() == Value::kList) {
      pickle_.charge(std::ssize(pickle_.items(list)) * 2 * sizeof(Entry));
      entries.reserve(pickle_.items(list).size());
    }
    for_each(list, "", [&](Value dict) { entries.push_back(read_entry(fields(dict))); });
  }

  Entry read_entry(const Fields& from) {
    if (from[kAction].type() != Value::kText) fail("action is missing");
    const i64 word = is(from[kAction], kFree) ? i64{kFreeCompleted} : from[kAction].payload();
    if (word > kFreeCompleted) return {};
    Entry entry{.action = static_cast<Action>(word)};
    entry.address = word == kOom ? count(from, kDeviceFree, kNone) : pointer(from, kAddr);
    entry.size = count(from, kSize);
    if (word != kOom) counted(entry.size);
    entry.stream = pointer(from, kStream, 0);
    entry.pool = pool(from[kPoolId], kNone);
    if (word < kFreeRequested) entry.stack = stack(from[kFrames]);
    // An empty list counts too: the backward pass runs on a thread that has no Python frames.
    if (from[kFrames].type() == Value::kList) entry.call = from[kFrames].payload();
    return entry;
  }

  void read_settings(Value dict, const std::string& prefix) {
    if (dict.type() != Value::kDict) return;
    const Values items = pairs(dict);
    for (std::size_t at = 0; at < items.size(); at += 2) {
      pickle_.charge(std::ssize(prefix));
      const std::string key = prefix + text(items[at]);
      const Value value = items[at + 1];
      if (value.type() == Value::kText) contents_.settings[key] = text(value);
      if (value.type() == Value::kInteger)
        contents_.settings[key] = std::to_string(value.payload());
      if (value.type() == Value::kReal) {
        char digits[32];
        contents_.settings[key].assign(digits,
                                       std::to_chars(digits, digits + 32, pickle_.real(value)).ptr);
      }
      if (prefix.empty()) read_settings(value, key + ".");
    }
  }

  Pickle& pickle_;
  i64 visits_left_, visits_ = 0, total_bytes_ = 0;
  std::vector<std::pair<const char*, i64>> place_;
  SnapshotContents contents_;
  std::map<std::array<i64, 2>, i64> pools_{{{0, 0}, 0}};
  std::map<std::array<i64, 3>, i64> frames_;
  std::unordered_map<i64, i64> frame_of_dict_;
  std::unordered_map<const Value*, i64> stack_of_items_;
  std::unordered_map<std::string, i64> stacks_;
};

}  // namespace

SnapshotParser::SnapshotParser(i64 memory_limit) : pickle_(memory_limit, kVocabulary) {}

SnapshotContents SnapshotParser::finish() { return Walker(pickle_).walk(); }

}  // namespace planner
