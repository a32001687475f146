// Reads a pickle of plain containers. It cannot run code, since it knows no opcode that does.
#pragma once

#include <deque>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/column.hpp"

namespace planner {

inline constexpr i64 kLow60Bits = (i64{1} << 60) - 1;

// A small integer, or the index of something that the Pickle holds.
class Value {
 public:
  // Tuples are lists, booleans are integers, and kHuge is an integer beyond ±2^60. A kTopBit is one
  // of those that is 64 bits wide with its top bit set; its payload is the low 60 bits.
  enum Type { kNull, kInteger, kHuge, kTopBit, kReal, kText, kList, kDict };

  Value() = default;
  Value(Type type, i64 payload) : bits_(payload * 8 + type) {}

  Type type() const { return static_cast<Type>(bits_ & 7); }
  i64 payload() const { return bits_ >> 3; }
  bool operator==(const Value&) const = default;

 private:
  i64 bits_ = 0;
};

using Values = std::span<const Value>;

// The raw bytes of an array, to hash or compare it as a whole.
template <typename T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// Every fault in the data is a std::invalid_argument.
class Pickle {
 public:
  // The nth of `vocabulary` becomes text number n, so that callers can switch on it.
  Pickle(i64 memory_limit, std::span<const std::string_view> vocabulary);

  void feed(std::string_view chunk);
  Value root() const;

  std::string_view text(Value value) const { return texts_[value.payload()]; }
  double real(Value value) const { return reals_[value.payload()]; }
  // A dictionary alternates keys and values. Equal lists usually share one address.
  Values items(Value container) const;

  i64 items_read() const { return items_read_; }
  // Counts memory against the limit.
  void charge(i64 bytes);

 private:
  struct Container {
    Value* items = nullptr;
    std::uint32_t size = 0, capacity = 0;
  };

  [[noreturn, gnu::cold]] void fail(std::string_view cause) const;
  std::size_t step(std::string_view data);
  void execute(unsigned char opcode, u64 argument, std::string_view body);
  void push(Value value);
  [[gnu::cold]] void grow_stack();
  void fetch(u64 slot);
  Value& top();
  std::size_t pop_mark();
  std::size_t last(std::size_t count) const;
  void remember(u64 slot);
  Value intern(std::string_view text);
  Value new_container(Value::Type type);
  void make_tuple(std::size_t first);
  void extend_top(Value::Type type, std::size_t first);
  void extend(Value target, Values added);

  i64 memory_limit_, memory_used_ = 0, position_ = 0, items_read_ = 0;
  bool stopped_ = false;
  std::string unread_;  // the start of an opcode whose end is in the next chunk
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value> memo_;
  std::deque<Container> containers_;
  std::vector<double> reals_;
  std::vector<std::string_view> texts_;
  std::unordered_map<std::string_view, i64> text_numbers_;
  std::unordered_set<std::string_view> list_contents_;
  std::pmr::monotonic_buffer_resource arena_;
};

}  // namespace planner
