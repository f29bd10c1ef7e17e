// Which row is in which slot, and which rows follow one another in an episode.
//
// A row's id only ever grows, and id % capacity is its slot. So an id names a living row exactly when its
// slot still holds that id.
#pragma once

#include <limits>
#include <vector>

#include "slot_set.h"

namespace rl {

constexpr i64 kNone = -1;
constexpr i64 kMaxCapacity = std::numeric_limits<std::int32_t>::max();
constexpr i64 kMaxCount = std::numeric_limits<std::uint32_t>::max();

class Chains {
 public:
  // With `skips`, `seek` takes logarithmic time, provided that chains lose rows only from their heads.
  Chains(const Memory& memory, i64 capacity, bool skips)
      : ended(memory, "ended", capacity),
        rows_(memory.array<Row>("rows", capacity)),
        skips_(memory.array<Skip>("skips", skips ? capacity : 0)) {}

  bool occupied(i64 slot) const { return rows_[slot].lap != 0; }
  i64 id(i64 slot) const { return (i64(rows_[slot].lap) - 1) * rows_.size() + slot; }
  i64 next(i64 slot) const { return rows_[slot].next; }
  i64 previous(i64 slot) const { return rows_[slot].previous; }
  i64 step(i64 slot) const { return rows_[slot].step; }
  void prefetch(i64 slot) const { rows_.prefetch(slot); }

  // The slot of a living row, else kNone.
  i64 find(i64 row_id) const {
    if (row_id < 0) return kNone;
    // Before Ice Lake, Intel's processors divide 64 bits three times as slowly as 32.
    const i64 slot = row_id <= kMaxCount ? std::uint32_t(row_id) % std::uint32_t(rows_.size()) : row_id % rows_.size();
    return id(slot) == row_id ? slot : kNone;
  }

  void append(i64 slot, i64 row_id, i64 previous, i64 step) {
    rows_[slot] = {0, std::int32_t(kNone), std::int32_t(previous), std::uint32_t(step)};
    rename(slot, row_id);
    ended.set(slot, false);
    if (previous != kNone) rows_[previous].next = std::int32_t(slot);
    link_skips(slot);
  }

  void rename(i64 slot, i64 row_id) { rows_[slot].lap = std::uint32_t(row_id / rows_.size() + 1); }

  void remove(i64 slot) {
    if (previous(slot) != kNone) rows_[previous(slot)].next = kNone;
    if (next(slot) != kNone) rows_[next(slot)].previous = kNone;
    forget(slot);
  }

  void forget(i64 slot) { rows_[slot].lap = 0; }

  // Cuts the links of a row that its neighbours do not return.
  void repair(i64 slot) {
    Row& row = rows_[slot];
    if (row.next != kNone && (!occupied(row.next) || previous(row.next) != slot)) row.next = kNone;
    if (row.previous != kNone && (!occupied(row.previous) || next(row.previous) != slot)) row.previous = kNone;
  }

  struct Reached {
    i64 slot, distance;
  };

  // Goes forward by `distance` steps, or to the end of the chain.
  Reached seek(i64 slot, i64 distance) const {
    distance = std::min(distance, rows_.size());
    i64 gone = 0;
    while (gone < distance && next(slot) != kNone) {
      const i64 jump = skips_.empty() || skips_[slot].forward == kNone ? 0 : lowest_bit(step(slot));
      const bool skip = jump > 1 && jump <= distance - gone;
      slot = skip ? skips_[slot].forward : next(slot);
      gone += skip ? jump : 1;
    }
    return {slot, gone};
  }

  // Goes back by `distance` steps, or to the head of the chain, and calls `visit` on each row it comes to.
  template <class Visit>
  Reached rewind(i64 slot, i64 distance, Visit visit) const {
    distance = std::min(distance, rows_.size());
    i64 gone = 0;
    for (; gone < distance && previous(slot) != kNone; ++gone) visit(slot = previous(slot));
    return {slot, gone};
  }

  Reached rewind(i64 slot, i64 distance) const {
    return rewind(slot, distance, [](i64) {});
  }

  // The chain that ends in `tail`, last row first.
  std::vector<i64> backwards(i64 tail) const {
    std::vector<i64> chain{tail};
    rewind(tail, rows_.size(), [&](i64 slot) { chain.push_back(slot); });
    return chain;
  }

  // Fills `windows` [anchor, before + 1 + after] with the slots round each anchor, repeating the rows at a
  // chain's ends, and `lengths` with the count of distinct rows from the anchor on.
  void windows(Span<const i64> anchors, i64 before, i64 after, Span<i64> windows, Span<i64> lengths) const {
    const i64 width = before + 1 + after;
    for (i64 i = 0; i < anchors.size(); ++i) {
      windows[i * width + before] = anchors[i];
      lengths[i] = 1;
      prefetch(anchors[i]);
    }
    // All windows advance together, so that their cache misses overlap.
    for (i64 column = before; column < width - 1; ++column) {
      for (i64 i = 0; i < anchors.size(); ++i) {
        const i64 here = windows[i * width + column], there = next(here);
        windows[i * width + column + 1] = there == kNone ? here : there;
        lengths[i] += there != kNone;
        prefetch(there);
      }
    }
    for (i64 column = before; column > 0; --column) {
      for (i64 i = 0; i < anchors.size(); ++i) {
        const i64 here = windows[i * width + column], there = previous(here);
        windows[i * width + column - 1] = there == kNone ? here : there;
        prefetch(there);
      }
    }
  }

  // As in a Fenwick tree, step s points to steps s - lowest_bit(s) and s + lowest_bit(s).
  // Rows are linked in the order of their chain.
  void link_skips(i64 slot) {
    if (skips_.empty()) return;
    const i64 target = step(slot) - lowest_bit(step(slot));
    i64 other = previous(slot);
    while (other != kNone && step(other) > target) {
      skips_[other].forward = std::int32_t(slot);
      const i64 back = skips_[other].back;
      other = back != kNone && id(back) < id(other) ? back : kNone;  // A younger row has taken its slot.
    }
    skips_[slot] = {std::int32_t(kNone), std::int32_t(other)};
  }

  Bits ended;  // The last rows of finished episodes.

 private:
  struct Row {
    std::uint32_t lap;  // id / capacity + 1, or 0 in an empty slot.
    std::int32_t next, previous;
    std::uint32_t step;  // Counted from the start of the episode, evicted rows included.
  };
  struct Skip {
    std::int32_t forward, back;
  };
  static_assert(kSavedAs<Row, 16> && offsetof(Row, next) == 4 && offsetof(Row, previous) == 8 && offsetof(Row, step) == 12);

  static i64 lowest_bit(i64 value) { return value & -value; }

  Span<Row> rows_;
  Span<Skip> skips_;
};

}  // namespace rl
