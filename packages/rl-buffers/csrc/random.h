// SplitMix64 (Steele, Lea and Flood, 2014). Its whole state is one word, which is saved with the buffer.
#pragma once

#include <algorithm>

#include "span.h"

namespace rl {

inline u64 scramble(u64 bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

struct Random {
  u64 state;

  // In [0, 1).
  double uniform() { return double(i64(scramble(state += 0x9e3779b97f4a7c15) >> 11)) * 0x1p-53; }
  i64 below(i64 bound) { return std::min(i64(uniform() * double(bound)), bound - 1); }
};

}  // namespace rl
