// Bounds-checked views of memory that Python owns.
//
// The core keeps all of its state in such memory, where zero bytes mean "empty". That is what lets one
// implementation live in RAM, in a file shared by processes, and in a save. Nothing read from it is trusted.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace rl {

using i64 = std::int64_t;
using u64 = std::uint64_t;

// A save holds some structs as they lie in memory, so each asserts its layout. A change needs a new format.
template <class T, size_t kBytes>
constexpr bool kSavedAs = sizeof(T) == kBytes && std::is_standard_layout_v<T> && std::is_trivially_copyable_v<T>;
static_assert(std::endian::native == std::endian::little && std::numeric_limits<double>::is_iec559);

[[noreturn]] inline void out_of_bounds() { throw std::out_of_range("A position lies outside the buffer."); }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address);
  asm volatile("");  // GCC takes a function that only prefetches for one without effect, and drops its calls.
#endif
}

template <class T>
class Span {
 public:
  Span() = default;
  Span(T* data, i64 size) : data_(data), size_(size) {}

  i64 size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }

  T& operator[](i64 position) const {
    if (u64(position) >= u64(size_)) out_of_bounds();
    return data_[position];
  }

  Span slice(i64 start, i64 count) const {
    if (start < 0 || count < 0 || start > size_ || count > size_ - start) out_of_bounds();
    return {data_ + start, count};
  }

  void prefetch(i64 position) const {
    if (u64(position) < u64(size_)) rl::prefetch(data_ + position);
  }

  void clear() const {
    for (T& item : *this) item = T{};
  }

 private:
  T* data_ = nullptr;
  i64 size_ = 0;
};

// Hands out named arrays: zeroed when new, otherwise as a save or another process left them.
class Memory {
 public:
  using Source = std::function<void*(const std::string& name, i64 bytes)>;
  explicit Memory(Source source) : source_(std::move(source)) {}

  template <class T>
  Span<T> array(const std::string& name, i64 count) const {
    if (count == 0) return {};
    return {static_cast<T*>(source_(name, count * i64(sizeof(T)))), count};
  }

 private:
  Source source_;
};

}  // namespace rl
