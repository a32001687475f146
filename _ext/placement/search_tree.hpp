// An ordered map that finds the nearest entry whose value is at most a limit, in O(log n).
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/column.hpp"

namespace planner {

// A treap in which each node knows the least value below it. Its depth, and so the depth of
// recursion, is logarithmic.
template <typename Key>
class SearchTree {
 public:
  struct Entry {
    Key key;
    i64 value;
  };

  // The key must be new.
  void insert(Key key, i64 value) {
    Index node = nodes_.size();
    if (unused_.empty()) {
      nodes_.emplace_back();
    } else {
      node = unused_.back();
      unused_.pop_back();
    }
    random_ = random_ * 6364136223846793005u + 1442695040888963407u;
    nodes_[node] = {{key, value}, value, static_cast<Index>(random_ >> 32), kNil, kNil};
    insert_under(root_, node);
  }

  // The key must be present.
  void erase(Key key) { erase_under(root_, key); }

  // Cheaper than erasing and inserting. The new key must fall between the same neighbours.
  void replace(Key key, Entry entry) { replace_under(root_, key, entry); }

  // The lowest entry with key >= `key` and value <= `limit`.
  std::optional<Entry> first_from(Key key, i64 limit) const {
    return entry_at(nearest<true>(root_, key, limit));
  }

  // The highest entry with key < `key` and value <= `limit`.
  std::optional<Entry> last_before(Key key, i64 limit) const {
    return entry_at(nearest<false>(root_, key, limit));
  }

 private:
  using Index = std::uint32_t;
  static constexpr Index kNil = 0;

  struct Node {
    Entry entry{};
    i64 least = kForever;
    Index priority = 0, left = kNil, right = kNil;
  };

  std::optional<Entry> entry_at(Index at) const {
    return at == kNil ? std::nullopt : std::optional(nodes_[at].entry);
  }

  void refresh(Node& node) {
    node.least = std::min({node.entry.value, nodes_[node.left].least, nodes_[node.right].least});
  }

  void split(Index at, Key key, Index& below, Index& rest) {
    if (at == kNil) {
      below = rest = kNil;
      return;
    }
    Node& node = nodes_[at];
    if (node.entry.key < key) {
      below = at;
      split(node.right, key, node.right, rest);
    } else {
      rest = at;
      split(node.left, key, below, node.left);
    }
    refresh(node);
  }

  Index join(Index low, Index high) {
    if (low == kNil || high == kNil) return low == kNil ? high : low;
    const bool low_on_top = nodes_[low].priority > nodes_[high].priority;
    if (low_on_top) {
      nodes_[low].right = join(nodes_[low].right, high);
    } else {
      nodes_[high].left = join(low, nodes_[high].left);
    }
    const Index top = low_on_top ? low : high;
    refresh(nodes_[top]);
    return top;
  }

  Index& child_towards(Node& node, Key key) {
    return key < node.entry.key ? node.left : node.right;
  }

  void insert_under(Index& at, Index fresh) {
    Node& node = nodes_[fresh];
    if (at == kNil || node.priority > nodes_[at].priority) {
      split(at, node.entry.key, node.left, node.right);
      at = fresh;
    } else {
      insert_under(child_towards(nodes_[at], node.entry.key), fresh);
    }
    refresh(nodes_[at]);
  }

  void erase_under(Index& at, Key key) {
    Node& node = nodes_[at];
    if (node.entry.key == key) {
      unused_.push_back(at);
      at = join(node.left, node.right);
    } else {
      erase_under(child_towards(node, key), key);
      refresh(node);
    }
  }

  void replace_under(Index at, Key key, Entry entry) {
    Node& node = nodes_[at];
    if (node.entry.key == key) {
      node.entry = entry;
    } else {
      replace_under(child_towards(node, key), key, entry);
    }
    refresh(node);
  }

  template <bool kUpwards>
  Index nearest(Index at, Key key, i64 limit) const {
    while (at != kNil && nodes_[at].least <= limit) {
      const Node& node = nodes_[at];
      if ((node.entry.key < key) != kUpwards) {
        const Index closer = nearest<kUpwards>(kUpwards ? node.left : node.right, key, limit);
        if (closer != kNil) return closer;
        if (node.entry.value <= limit) return at;
      }
      at = kUpwards ? node.right : node.left;
    }
    return kNil;
  }

  std::vector<Node> nodes_{Node{}};
  std::vector<Index> unused_;
  Index root_ = kNil;
  u64 random_ = 0;
};

}  // namespace planner
