// Sets of slots at one bit each.
#pragma once

#include <bit>

#include "random.h"
#include "tree.h"

namespace rl {

class Bits {
 public:
  Bits(const Memory& memory, const std::string& name, i64 capacity)
      : words(memory.array<u64>(name, (capacity + 63) / 64)) {}

  bool operator[](i64 slot) const { return words[slot >> 6] >> (slot & 63) & 1; }

  void set(i64 slot, bool value) {
    u64& word = words[slot >> 6];
    word = (word & ~(u64(1) << (slot & 63))) | u64(value) << (slot & 63);
  }

  Span<u64> words;
};

// A set that can be counted and drawn from uniformly, however sparse it is.
class SlotSet {
 public:
  SlotSet(const Memory& memory, const std::string& name, i64 capacity)
      : bits_(memory, name, capacity),
        leaves_(memory.array<double>(name + "_counts", whole_nodes(bits_.words.size()))),
        counts_(memory, name + "_counts", leaves_) {}

  bool operator[](i64 slot) const { return bits_[slot]; }
  void prefetch(i64 slot) const { bits_.words.prefetch(slot >> 6); }
  i64 size() const { return counts_.root() > 0 ? i64(std::min(counts_.root(), 0x1p31)) : 0; }

  void set(i64 slot, bool value) {
    if (bits_[slot] == value) return;
    bits_.set(slot, value);
    counts_.set(slot >> 6, std::popcount(bits_.words[slot >> 6]));
  }

  void clear() {
    bits_.words.clear();
    leaves_.clear();
    counts_.rebuild(leaves_.size());
  }

  // The set is not empty, and its members lie below `bound`.
  i64 draw(Random& random, i64 bound) const {
    for (int attempt = 0; attempt < 4; ++attempt) {
      const i64 slot = random.below(bound);
      if (bits_[slot]) return slot;
    }
    double rank = double(random.below(size()));
    i64 word;
    counts_.locate({&rank, 1}, {&word, 1});
    u64 members = bits_.words[word];
    for (; rank >= 1 && members; --rank) members &= members - 1;
    return word * 64 + std::countr_zero(members);
  }

 private:
  Bits bits_;
  Span<double> leaves_;
  Tree<Sum> counts_;
};

}  // namespace rl
