// Priorities, and the masses (priority ^ alpha, or 0 for a row that cannot be drawn) that draws follow.
#pragma once

#include <cmath>
#include <cstdio>
#include <vector>

#include "random.h"
#include "tree.h"

namespace rl {

// With alpha at most kMaxAlpha, the masses of a full buffer cannot overflow.
constexpr double kMaxPriority = 3.5e38, kMaxAlpha = 4;

inline void require_priorities(Span<const double> priorities) {
  for (i64 i = 0; i < priorities.size(); ++i) {
    if (priorities[i] >= 0 && priorities[i] <= kMaxPriority) continue;
    char message[160];
    std::snprintf(message, sizeof message,
                  "Priorities must be finite in float32 and not negative, but number %lld is %g. Nothing was changed.",
                  static_cast<long long>(i), priorities[i]);
    throw std::invalid_argument(message);
  }
}

class Priorities {
 public:
  Priorities(const Memory& memory, i64 capacity)
      : highest(memory, "highest", memory.array<double>("priorities", whole_nodes(capacity))),
        masses_(memory.array<double>("masses", whole_nodes(capacity))),
        total_(memory, "total", masses_),
        lightest_(memory, "lightest", masses_) {}

  struct Weighed {
    double priority, mass;
  };
  static double mass_of(double priority, double alpha) { return priority > 0 ? std::pow(priority, alpha) : 0; }

  double total() const { return total_.root(); }

  void weigh(i64 slot, bool drawable, double alpha) {
    const double value = mass(slot, drawable, alpha);
    total_.set(slot, value);
    lightest_.set(slot, value);
  }

  // Of several values for one slot, the last holds.
  template <class Set>
  void set_many(const std::vector<i64>& slots, const std::vector<Weighed>& values, const Set& drawable) {
    for (size_t i = 0; i < slots.size(); ++i) {
      highest[slots[i]] = values[i].priority;
      masses_[slots[i]] = drawable[slots[i]] ? values[i].mass : 0;
    }
    highest.rebuild(slots);
    total_.rebuild(slots);
    lightest_.rebuild(slots);
  }

  template <class Set>
  void weigh_all(i64 count, const Set& drawable, double alpha) {
    for (i64 slot = 0; slot < count; ++slot) masses_[slot] = mass(slot, drawable[slot], alpha);
    highest.rebuild(count);
    total_.rebuild(count);
    lightest_.rebuild(count);
  }

  void prefetch(i64 slot) const {
    highest.prefetch(slot);
    total_.prefetch(slot);
    lightest_.prefetch(slot);
  }

  // Finds the rows at the given fractions of the total mass.
  void locate(Span<double> fractions, Span<i64> slots) const {
    for (double& fraction : fractions) fraction *= total();
    total_.locate(fractions, slots);
  }

  // The importance weight, scaled so that the largest in the buffer is 1.
  float weight(i64 slot, double beta) const {
    return float(std::pow(std::min(lightest_.root() / masses_[slot], 1.0), beta));
  }

  Tree<Max> highest;  // Its leaves are the priorities.

 private:
  double mass(i64 slot, bool drawable, double alpha) const {
    return drawable ? mass_of(highest[slot], alpha) : 0;
  }

  Span<double> masses_;
  Tree<Sum> total_;
  Tree<MinPositive> lightest_;
};

}  // namespace rl
