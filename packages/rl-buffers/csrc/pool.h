// Bookkeeping for items kept outside the records: reference counts, and chains of equal blocks.
//
// An item is named by its first block. Block 0 is the pool's own header, so 0 also means "no item".
#pragma once

#include <vector>

#include "span.h"

namespace rl {

class Pool {
 public:
  struct Block {
    std::uint32_t references, next;
  };
  static_assert(kSavedAs<Block, 8> && offsetof(Block, next) == 4);

  explicit Pool(Span<Block> blocks) : blocks_(blocks), free_(blocks[0].next), touched_(blocks[0].references) {}

  // Makes one item of each length, with one reference, and lists their blocks in order.
  // Returns false, with nothing changed, if the pool has to grow first.
  bool allocate(Span<const i64> lengths, Span<i64> out) {
    i64 room = blocks_.size() - 1 - touched_;
    if (room < 0) out_of_bounds();
    for (i64 block = free_; block != 0 && room < out.size(); block = blocks_[block].next) ++room;
    if (room < out.size()) return false;
    i64 position = 0;
    for (i64 length : lengths) {
      for (i64 k = 0; k < length; ++k, ++position) {
        const std::uint32_t block = free_ != 0 ? free_ : ++touched_;
        if (free_ != 0) free_ = blocks_[block].next;
        blocks_[block] = {k == 0, 0};
        if (k > 0) blocks_[out[position - 1]].next = block;
        out[position] = block;
      }
    }
    return true;
  }

  // Puts `items` [row, width] into the rows of `table` named by `slots`, and lets go of what they held.
  void assign(Span<std::uint32_t> table, i64 width, Span<const i64> slots, Span<const i64> items) {
    for (i64 i = 0; i < items.size(); ++i) {
      if (slots[i / width] >= 0) ++blocks_[items[i]].references;
    }
    for (i64 i = 0; i < items.size(); ++i) {
      if (slots[i / width] < 0) continue;
      if (slots[i / width] >= table.size() / width) out_of_bounds();
      std::uint32_t& cell = table[slots[i / width] * width + i % width];
      const i64 old = cell;
      cell = std::uint32_t(items[i]);
      release(old);
    }
  }

  void release(i64 item) {
    if (item == 0 || --blocks_[item].references > 0) return;
    i64 last = item;
    follow(item, [&](i64 block) { last = block; });
    blocks_[last].next = free_;
    free_ = std::uint32_t(item);
  }

  template <class Visit>
  void follow(i64 item, Visit visit) const {
    for (i64 left = blocks_.size(); item != 0 && left > 0; item = blocks_[item].next, --left) visit(item);
  }

 private:
  Span<Block> blocks_;
  std::uint32_t& free_;     // The head of the chain of released blocks, which are reused first,
  std::uint32_t& touched_;  // so that the blocks past this count never take up memory.
};

// What the frames of a transition have in common with those before them.
enum Overlap : std::uint8_t {
  kContinues = 1,  // The observation is the next observation of the step before.
  kRepeats = 2,    // All of the observation's frames are the same.
  kShifts = 4,     // The next observation is the observation moved along by one frame.
};

// Names each frame of a batch [stream, step, 2, frames] by the first frame that equals it: a position in the
// returned list of new frames, or minus an item of `before` [stream, frames], each stream's last next observation.
inline std::vector<i64> label_frames(Span<const std::uint8_t> overlaps, i64 steps, i64 frames, Span<const i64> before,
                                     Span<i64> labels) {
  std::vector<i64> fresh;
  for (i64 row = 0; row < overlaps.size(); ++row) {
    for (i64 k = 0; k < 2 * frames; ++k) {
      const i64 at = row * 2 * frames + k;
      if (k < frames && overlaps[row] & kContinues) {
        labels[at] = row % steps ? labels[at - frames] : -i64(std::uint32_t(before[row / steps * frames + k]));
      } else if (k > 0 && k < frames && overlaps[row] & kRepeats) {
        labels[at] = labels[at - 1];
      } else if (k >= frames && k < 2 * frames - 1 && overlaps[row] & kShifts) {
        labels[at] = labels[at - frames + 1];
      } else {
        labels[at] = i64(fresh.size());
        fresh.push_back(at);
      }
    }
  }
  return fresh;
}

}  // namespace rl
