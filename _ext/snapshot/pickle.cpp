#include "snapshot/pickle.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace planner {
namespace {

constexpr std::size_t kMaxDepth = 1 << 20;
constexpr u64 kMaxText = 1 << 24;
constexpr i64 kHashEntryBytes = 64;
constexpr i64 kMemoryAllowance = 128 << 20, kMemoryPerByte = 24;  // real files need under 8

// The names are those of Python's pickletools.
// clang-format off
enum Opcode : unsigned char {
  MARK = '(', STOP = '.', POP = '0', POP_MARK = '1', DUP = '2', PROTO = 0x80, FRAME = 0x95,
  NONE = 'N', NEWTRUE = 0x88, NEWFALSE = 0x89, BINFLOAT = 'G',
  BININT = 'J', BININT1 = 'K', BININT2 = 'M', LONG1 = 0x8a, LONG4 = 0x8b,
  SHORT_BINUNICODE = 0x8c, BINUNICODE = 'X', BINUNICODE8 = 0x8d,
  SHORT_BINBYTES = 'C', BINBYTES = 'B', BINBYTES8 = 0x8e, BYTEARRAY8 = 0x96,
  EMPTY_LIST = ']', APPEND = 'a', APPENDS = 'e', EMPTY_SET = 0x8f, ADDITEMS = 0x90,
  EMPTY_TUPLE = ')', TUPLE = 't', TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87, FROZENSET = 0x91,
  EMPTY_DICT = '}', SETITEM = 's', SETITEMS = 'u',
  BINGET = 'h', LONG_BINGET = 'j', BINPUT = 'q', LONG_BINPUT = 'r', MEMOIZE = 0x94,
  GLOBAL = 'c', STACK_GLOBAL = 0x93, INST = 'i', OBJ = 'o', REDUCE = 'R', BUILD = 'b',
  NEWOBJ = 0x81, NEWOBJ_EX = 0x92, EXT1 = 0x82, EXT2 = 0x83, EXT4 = 0x84,
  PERSID = 'P', BINPERSID = 'Q',
};
// clang-format on

struct Layout {
  unsigned char argument_bytes = 0;
  bool has_body = false;  // whose length is the argument
};

constexpr auto kLayouts = [] {
  std::array<Layout, 256> layouts{};
  for (Opcode op : {PROTO, BININT1, BINGET, BINPUT}) layouts[op] = {1, false};
  for (Opcode op : {BININT2}) layouts[op] = {2, false};
  for (Opcode op : {BININT, LONG_BINGET, LONG_BINPUT}) layouts[op] = {4, false};
  for (Opcode op : {FRAME, BINFLOAT}) layouts[op] = {8, false};
  for (Opcode op : {LONG1, SHORT_BINUNICODE, SHORT_BINBYTES}) layouts[op] = {1, true};
  for (Opcode op : {LONG4, BINUNICODE, BINBYTES}) layouts[op] = {4, true};
  for (Opcode op : {BINUNICODE8, BINBYTES8, BYTEARRAY8}) layouts[op] = {8, true};
  return layouts;
}();

// Reads 8 bytes, of which `count` matter. Data is always followed by padding.
u64 little_endian(const char* bytes, std::size_t count) {
  static_assert(std::endian::native == std::endian::little);
  u64 number;
  std::memcpy(&number, bytes, sizeof number);
  return count == 8 ? number : number & ((u64{1} << 8 * count) - 1);
}

Value long_integer(std::string_view bytes) {
  if (bytes.empty()) return {Value::kInteger, 0};
  const bool unsigned_word = bytes.size() == 9 && bytes.back() == 0;
  if (bytes.size() > 8 && !unsigned_word) return {Value::kHuge, 0};
  const int count = std::min<int>(bytes.size(), 8), spare_bits = 64 - 8 * count;
  const i64 number =
      static_cast<i64>(little_endian(bytes.data(), count) << spare_bits) >> spare_bits;
  if (number < -kLow60Bits || (number < 0 && unsigned_word)) {
    return {Value::kTopBit, number & kLow60Bits};
  }
  return number > kLow60Bits ? Value(Value::kHuge, 0) : Value(Value::kInteger, number);
}

double big_endian_real(u64 bytes) {
  u64 bits = 0;
  for (int byte = 0; byte < 8; ++byte, bytes >>= 8) bits = bits << 8 | (bytes & 255);
  return std::bit_cast<double>(bits);
}

}  // namespace

Pickle::Pickle(i64 memory_limit, std::span<const std::string_view> vocabulary)
    : memory_limit_(memory_limit) {
  for (std::string_view word : vocabulary) intern(word);
}

void Pickle::fail(std::string_view cause) const {
  throw std::invalid_argument("byte " + std::to_string(position_) + ": " + std::string(cause));
}

void Pickle::charge(i64 bytes) {
  memory_used_ += bytes;
  if (memory_used_ > std::min(memory_limit_, kMemoryAllowance + kMemoryPerByte * position_)) {
    fail("it expands past the limit for a snapshot of its size");
  }
}

void Pickle::feed(std::string_view chunk) {
  if (stopped_) return;
  unread_.append(chunk).append(sizeof(u64), '\0');
  std::string_view data(unread_.data(), unread_.size() - sizeof(u64));
  while (!stopped_ && !data.empty()) {
    const std::size_t used = step(data);
    if (used == 0) break;
    data.remove_prefix(used);
    position_ += used;
  }
  unread_.resize(unread_.size() - sizeof(u64));
  unread_.erase(0, unread_.size() - data.size());
}

Value Pickle::root() const {
  if (!stopped_) fail("the pickle is cut off");
  return stack_.back();
}

Values Pickle::items(Value container) const {
  const Container& found = containers_[container.payload()];
  return {found.items, found.size};
}

// Returns the bytes that one opcode took, or 0 if they are not all here yet.
inline std::size_t Pickle::step(std::string_view data) {
  const unsigned char opcode = data[0];
  // Most opcodes fetch a key or a frame. A constant length lets the processor run ahead of them.
  if (opcode == BINGET && data.size() >= 2) {
    fetch(little_endian(&data[1], 1));
    return 2;
  }
  if (opcode == LONG_BINGET && data.size() >= 5) {
    fetch(little_endian(&data[1], 4));
    return 5;
  }
  const Layout layout = kLayouts[opcode];
  const std::size_t header = 1 + layout.argument_bytes;
  if (data.size() < header) return 0;
  const u64 argument = little_endian(data.data() + 1, layout.argument_bytes);
  const u64 length = layout.has_body ? argument : 0;
  if (length > kMaxText) fail("it declares a value longer than the limit of 16 MiB");
  if (data.size() < header + length) return 0;
  execute(opcode, argument, {data.data() + header, length});
  return header + length;
}

[[gnu::always_inline]] inline void Pickle::execute(unsigned char opcode, u64 argument,
                                                   std::string_view body) {
  // clang-format off
  switch (opcode) {
    case MEMOIZE: return remember(memo_.size());
    case BINPUT: case LONG_BINPUT: return remember(argument);

    case NONE: return push({});
    case NEWTRUE: case NEWFALSE: return push({Value::kInteger, opcode == NEWTRUE});
    case BININT1: case BININT2: return push({Value::kInteger, static_cast<i64>(argument)});
    case BININT: return push({Value::kInteger, static_cast<std::int32_t>(argument)});
    case LONG1: case LONG4: return push(long_integer(body));
    case BINFLOAT:
      charge(2 * sizeof(double));
      reals_.push_back(big_endian_real(argument));
      return push({Value::kReal, std::ssize(reals_) - 1});
    case SHORT_BINUNICODE: case BINUNICODE: case BINUNICODE8:
    case SHORT_BINBYTES: case BINBYTES: case BINBYTES8: case BYTEARRAY8:
      return push(intern(body));

    case EMPTY_LIST: case EMPTY_TUPLE: case EMPTY_SET: return push(new_container(Value::kList));
    case EMPTY_DICT: return push(new_container(Value::kDict));
    case TUPLE: case FROZENSET: return make_tuple(pop_mark());
    case TUPLE1: case TUPLE2: case TUPLE3: return make_tuple(last(opcode - TUPLE1 + 1));
    case APPEND: return extend_top(Value::kList, last(1));
    case APPENDS: case ADDITEMS: return extend_top(Value::kList, pop_mark());
    case SETITEM: return extend_top(Value::kDict, last(2));
    case SETITEMS: return extend_top(Value::kDict, pop_mark());

    case MARK:
      if (marks_.size() == kMaxDepth) fail("its contents are nested too deeply");
      return marks_.push_back(stack_.size());
    case POP: return stack_.resize(last(1));
    case POP_MARK: return stack_.resize(pop_mark());
    case DUP: return push(top());
    case PROTO: case FRAME: return;
    case STOP:
      top();
      stopped_ = true;
      return;

    case GLOBAL: case STACK_GLOBAL: case INST: case OBJ: case REDUCE: case BUILD: case NEWOBJ:
    case NEWOBJ_EX: case EXT1: case EXT2: case EXT4: case PERSID: case BINPERSID:
      fail("refused: the pickle names a Python global, which could run code; "
           "a memory snapshot holds only plain data");
    default: fail("the pickle is damaged: unknown opcode " + std::to_string(opcode));
  }
  // clang-format on
}

inline void Pickle::push(Value value) {
  if (stack_.size() == stack_.capacity()) grow_stack();
  stack_.push_back(value);
}

// PyTorch's C++ pickler puts a whole list after one mark, so only memory limits what follows one.
void Pickle::grow_stack() {
  if (marks_.empty() && stack_.size() >= kMaxDepth) fail("its contents are nested too deeply");
  charge(stack_.size() * sizeof(Value));
  stack_.reserve(std::max<std::size_t>(2 * stack_.size(), 1024));
}

inline void Pickle::fetch(u64 slot) {
  if (slot >= memo_.size()) fail("the pickle is damaged: it refers to nothing");
  push(memo_[slot]);
}

inline Value& Pickle::top() { return stack_[last(1)]; }

// Where the last `count` values of the stack begin.
inline std::size_t Pickle::last(std::size_t count) const {
  if (stack_.size() < count) fail("the pickle is damaged: a value is missing");
  return stack_.size() - count;
}

std::size_t Pickle::pop_mark() {
  if (marks_.empty() || marks_.back() > stack_.size()) {
    fail("the pickle is damaged: a container ends that never began");
  }
  const std::size_t first = marks_.back();
  marks_.pop_back();
  return first;
}

void Pickle::remember(u64 slot) {
  if (slot > memo_.size() + 1) fail("the pickle is damaged: a memo index is out of range");
  while (memo_.size() <= slot) {
    charge(2 * sizeof(Value));
    memo_.emplace_back();
  }
  memo_[slot] = top();
}

Value Pickle::intern(std::string_view text) {
  auto found = text_numbers_.find(text);
  if (found == text_numbers_.end()) {
    charge(std::ssize(text) + 2 * kHashEntryBytes);
    char* copy = static_cast<char*>(arena_.allocate(text.size() + 1, 1));
    texts_.emplace_back(copy, text.copy(copy, text.size()));
    found = text_numbers_.emplace(texts_.back(), std::ssize(texts_) - 1).first;
  }
  return {Value::kText, found->second};
}

Value Pickle::new_container(Value::Type type) {
  charge(sizeof(Container));
  containers_.emplace_back();
  return {type, std::ssize(containers_) - 1};
}

void Pickle::make_tuple(std::size_t first) {
  const Value tuple = new_container(Value::kList);
  extend(tuple, Values(stack_).subspan(first));
  stack_.resize(first);
  push(tuple);
}

void Pickle::extend_top(Value::Type type, std::size_t first) {
  const bool unpaired = type == Value::kDict && (stack_.size() - first) % 2;
  if (first == 0 || stack_[first - 1].type() != type || unpaired) {
    fail("the pickle is damaged: items are added to something that cannot hold them");
  }
  extend(stack_[first - 1], Values(stack_).subspan(first));
  stack_.resize(first);
}

// Most of a snapshot is lists of frames that repeat, so equal lists are stored once. A shared list
// has no spare capacity, and so moves before it changes.
void Pickle::extend(Value target, Values added) {
  Container& container = containers_[target.payload()];
  const std::size_t size = container.size + added.size();
  if (size > std::numeric_limits<std::int32_t>::max()) fail("a list is too long");
  items_read_ += std::ssize(added);
  const bool shareable = target.type() == Value::kList && container.size == 0 && size > 0;
  if (const auto same = shareable ? list_contents_.find(bytes_of(added)) : list_contents_.end();
      same != list_contents_.end()) {
    container.items = reinterpret_cast<Value*>(const_cast<char*>(same->data()));
    container.size = container.capacity = size;
    return;
  }
  if (size > container.capacity) {
    container.capacity = std::max<std::size_t>(size, 2 * container.size);
    charge(container.capacity * sizeof(Value) + (shareable ? kHashEntryBytes : 0));
    Value* moved = std::pmr::polymorphic_allocator<Value>(&arena_).allocate(container.capacity);
    std::copy_n(container.items, container.size, moved);
    container.items = moved;
  }
  std::ranges::copy(added, container.items + container.size);
  container.size = size;
  if (shareable) list_contents_.insert(bytes_of(items(target)));
}

}  // namespace planner
