// Where each stream left off: a hash table from stream key to its newest row.
//
// Room is reserved for as many open streams as there are rows, but only a prefix is used and touched.
#pragma once

#include <vector>

#include "chains.h"

namespace rl {

class Streams {
 public:
  enum State : std::uint32_t { kUnused, kOpen, kClosed };
  struct Entry {
    i64 key, tail_id;
    std::uint32_t next_step;
    State state;
  };
  static_assert(kSavedAs<Entry, 24> && offsetof(Entry, tail_id) == 8 && offsetof(Entry, next_step) == 16 &&
                offsetof(Entry, state) == 20 && kUnused == 0 && kOpen == 1 && kClosed == 2);

  Streams(const Memory& memory, i64 capacity)
      : counts_(memory.array<i64>("stream_counts", 2)),
        entries_(memory.array<Entry>("streams", std::max(kSmallest, 2 * capacity + 2))) {}

  // The entry of `key`, or the unused one that it would take.
  Entry& find(i64 key) const {
    const i64 size = active();
    i64 position = i64(scramble(u64(key)) % u64(size));
    for (i64 probes = 0; probes < size; ++probes, position = position + 1 == size ? 0 : position + 1) {
      Entry& entry = entries_[position];
      if (entry.state == kUnused || entry.key == key) return entry;
    }
    out_of_bounds();
  }

  // The caller fills in the entry's state.
  Entry& find_or_add(i64 key, const Chains& chains) {
    if (Entry& entry = find(key); entry.state != kUnused) return entry;
    if (used() < 0 || used() >= active() * 3 / 4) rehash(chains);
    Entry& entry = find(key);
    entry.key = key;
    ++used();
    return entry;
  }

  i64 used_bytes() const { return active() * i64(sizeof(Entry)); }

 private:
  static constexpr i64 kSmallest = 64;

  i64 active() const { return std::clamp(counts_[0], kSmallest, entries_.size()); }
  i64& used() const { return counts_[1]; }

  // Keeps the streams that can still be joined to a stored row.
  void rehash(const Chains& chains) {
    std::vector<Entry> kept;
    for (Entry& entry : entries_.slice(0, active())) {
      if (entry.state == kOpen && chains.find(entry.tail_id) != kNone) kept.push_back(entry);
      entry = {};
    }
    used() = i64(kept.size());
    counts_[0] = 3 * used();
    for (const Entry& entry : kept) find(entry.key) = entry;
  }

  Span<i64> counts_;
  Span<Entry> entries_;
};

}  // namespace rl
