// 8-ary reduction trees over non-negative float64 leaves. Eight siblings fill one cache line.
//
// A parent is always recomputed from its children, never adjusted by a difference, so rounding errors
// cannot build up and a tree is a pure function of its leaves.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "span.h"

namespace rl {

constexpr i64 kFanout = 8;

inline i64 whole_nodes(i64 count) { return (count + kFanout - 1) / kFanout * kFanout; }

struct Sum {
  static double of(double a, double b) { return a + b; }
};
struct Max {
  static double of(double a, double b) { return std::max(a, b); }
};
// Zero stands for "no value".
struct MinPositive {
  // Such doubles are ordered as their bits are, and subtracting one takes zero round to the top.
  static double of(double a, double b) {
    return std::bit_cast<double>(std::min(std::bit_cast<u64>(a) - 1, std::bit_cast<u64>(b) - 1) + 1);
  }
};

template <class Combine>
class Tree {
 public:
  Tree() = default;

  // Several trees may stand on the same leaves, whose count is a multiple of kFanout.
  Tree(const Memory& memory, const std::string& name, Span<double> leaves) : levels_{leaves} {
    for (i64 count = leaves.size(); count > 1;) {
      count = whole_nodes(count) / kFanout;
      levels_.push_back(memory.array<double>(name + std::to_string(levels_.size()), whole_nodes(count)));
    }
  }

  double root() const { return levels_.back()[0]; }
  double& operator[](i64 leaf) const { return levels_[0][leaf]; }

  void set(i64 leaf, double value) {
    levels_[0][leaf] = value;
    for (size_t level = 1; level < levels_.size(); ++level) {
      leaf /= kFanout;
      const double combined = combine(level, leaf);
      if (levels_[level][leaf] == combined) return;
      levels_[level][leaf] = combined;
    }
  }

  // Recomputes the parents of these leaves. The whole batch goes up one level at a time, so that no step
  // waits for the one before it, and the small levels at the top are done only once.
  void rebuild(std::vector<i64> nodes) {
    for (size_t level = 1; level < levels_.size() && !nodes.empty(); ++level) {
      const Span<double> parents = levels_[level];
      const i64 count = levels_[level - 1].size() / kFanout;
      size_t changed = 0;
      if (count <= i64(nodes.size())) {
        for (i64 node = 0; node < count; ++node) parents[node] = combine(level, node), nodes[changed++] = node;
      } else {
        for (const i64 child : nodes) {
          const i64 node = nodes[changed] = child / kFanout;
          const double combined = combine(level, node);
          changed += parents[node] != combined;
          parents[node] = combined;
        }
      }
      nodes.resize(changed);
    }
  }

  // Recomputes the parents of the first `count` leaves.
  void rebuild(i64 count) {
    for (size_t level = 1; level < levels_.size(); ++level) {
      count = whole_nodes(count) / kFanout;
      for (i64 node = 0; node < count; ++node) levels_[level][node] = combine(level, node);
    }
  }

  void prefetch(i64 leaf) const {
    for (size_t level = 0; level < 3 && level < levels_.size(); ++level, leaf /= kFanout) {
      levels_[level].prefetch(leaf);
    }
  }

  // For sums: finds the leaf in which each mass falls, and leaves the offset into that leaf in `masses`.
  // The whole batch goes down one level at a time, so that its cache misses overlap.
  void locate(Span<double> masses, Span<i64> nodes) const {
    nodes.clear();
    for (size_t level = levels_.size() - 1; level > 0; --level) {
      for (i64 i = 0; i < nodes.size(); ++i) {
        nodes[i] = nodes[i] * kFanout + pick(children(level, nodes[i]), masses[i]);
        if (level > 1) levels_[level - 2].prefetch(nodes[i] * kFanout);
      }
    }
  }

  // For minima and maxima: a leaf that holds the root's value.
  i64 extreme() const {
    i64 node = 0;
    for (size_t level = levels_.size() - 1; level > 0; --level) {
      const double* child = children(level, node);
      node = node * kFanout + (std::find(child, child + kFanout - 1, root()) - child);
    }
    return node;
  }

  std::vector<i64> positive_leaves() const {
    std::vector<i64> nodes{0};
    for (size_t level = levels_.size() - 1; level > 0; --level) {
      std::vector<i64> below;
      for (i64 node : nodes) {
        for (i64 k = 0; k < kFanout; ++k) {
          if (children(level, node)[k] > 0) below.push_back(node * kFanout + k);
        }
      }
      nodes.swap(below);
    }
    return nodes;
  }

 private:
  const double* children(size_t level, i64 node) const {
    return levels_[level - 1].slice(node * kFanout, kFanout).begin();
  }

  double combine(size_t level, i64 node) const {
    const double* c = children(level, node);
    constexpr auto of = Combine::of;
    return of(of(of(c[0], c[1]), of(c[2], c[3])), of(of(c[4], c[5]), of(c[6], c[7])));
  }

  // Counts instead of branching: which child is taken cannot be predicted.
  static i64 pick(const double* child, double& mass) {
    double before[kFanout + 1];
    before[0] = 0;
    i64 chosen = 0;
#pragma GCC unroll 8
    for (i64 k = 0; k < kFanout; ++k) {
      before[k + 1] = before[k] + child[k];
      chosen += before[k + 1] <= mass;
    }
    if (chosen == kFanout) {  // Rounding carried the mass to the very total: take the last child that has any.
      do --chosen;
      while (chosen > 0 && !(child[chosen] > 0));
    }
    mass -= before[chosen];
    return chosen;
  }

  std::vector<Span<double>> levels_;
};

}  // namespace rl
