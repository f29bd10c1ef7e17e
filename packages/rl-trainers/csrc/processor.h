// Which of the built kernels this processor can run, and its handling of subnormal numbers.
#pragma once

#include <deque>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(EXECUTOR_X86)
#include <immintrin.h>
#if defined(_MSC_VER)
#include <intrin.h>
#endif
#endif

#include "instructions.h"

namespace executor {

struct InstructionSet : Catalogue {
  // A name, and the types of the result and the arguments.
  using Key = std::pair<std::string, std::vector<int>>;

  std::string name;
  const Kernels& kernels;
  std::map<Key, Function> functions;
  std::map<Key, Reducer> reducers;

  InstructionSet(const char* name, const Kernels& kernels) : name(name), kernels(kernels) { kernels.list(*this); }

  void add(const Signature& signature, Function function) override { functions[key(signature)] = function; }
  void add(const Signature& signature, Reducer reducer) override { reducers[key(signature)] = reducer; }

  template <class Kernel>
  static Kernel find(const std::map<Key, Kernel>& among, const std::string& name, const std::vector<int>& types) {
    const auto found = among.find({name, types});
    if (found == among.end()) throw std::invalid_argument("There is no " + name + " of these types.");
    return found->second;
  }

  static Key key(const Signature& signature) {
    Key key{signature.name, {int(signature.out)}};
    for (int i = 0; i < signature.arity; ++i) key.second.push_back(int(signature.in[i]));
    return key;
  }
};

#if defined(EXECUTOR_X86) && defined(_MSC_VER)
// The processor's flags must be set, and the system must save the registers.
inline bool has(unsigned flags, unsigned registers) {
  int basic[4], extended[4];
  __cpuid(basic, 1), __cpuidex(extended, 7, 0);
  const unsigned fma_and_xsave = 1u << 12 | 1u << 27;
  return (basic[2] & fma_and_xsave) == fma_and_xsave && (extended[1] & flags) == flags &&
         (_xgetbv(0) & registers) == registers;
}
inline bool has_avx2() { return has(1u << 5, 0x06); }
inline bool has_avx512() { return has(1u << 16 | 1u << 17 | 1u << 30 | 1u << 31, 0xe6); }
#elif defined(EXECUTOR_X86)
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
#endif

// The fastest first.
inline const std::deque<InstructionSet>& instruction_sets() {
  static const std::deque<InstructionSet> sets = [] {
    std::deque<InstructionSet> found;
#if defined(EXECUTOR_X86)
    if (has_avx512()) found.emplace_back("avx512", kernels_avx512);
    if (has_avx2()) found.emplace_back("avx2", kernels_avx2);
#endif
#if defined(__aarch64__)
    found.emplace_back("neon", kernels_plain);
#else
    found.emplace_back("plain", kernels_plain);
#endif
    return found;
  }();
  return sets;
}

inline const InstructionSet& find_instruction_set(const std::string& name) {
  for (const InstructionSet& set : instruction_sets())
    if (set.name == name) return set;
  throw std::invalid_argument("This processor has no instruction set " + name + ".");
}

// While one exists, subnormal results are kept or become 0. The optimizer's moments of a unit that no longer
// learns decay to subnormals, and Intel's processors take a hundred times as long over each of those.
class SubnormalResults {
 public:
#if defined(EXECUTOR_X86)
  explicit SubnormalResults(bool kept) : earlier_(_mm_getcsr()) { _mm_setcsr(kept ? earlier_ & ~0x8000u : earlier_ | 0x8000u); }
  ~SubnormalResults() { _mm_setcsr(earlier_); }

 private:
  unsigned earlier_;
#else
  explicit SubnormalResults(bool) {}
#endif
};

}  // namespace executor
