// Copies between a table of packed records and one dense array per field.
//
// All the fields of a row lie together, so a random row costs a few adjacent cache lines (or one page of a
// file) instead of one or two for every field.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "span.h"

namespace rl {

struct Column {
  i64 offset, width;  // In bytes, within a record.
  Span<char> dense;
};

class Records {
 public:
  Records(Span<char> table, i64 width, const std::vector<Column>& columns, i64 count)
      : table_(table.begin()), width_(width), rows_(width > 0 ? table.size() / width : 0), columns_(columns) {
    for (const Column& column : columns_) {
      require(column.offset >= 0 && column.width >= 0 && column.offset <= width && column.width <= width - column.offset,
              "A field lies outside its record.");
      require(count > 0 && column.dense.size() % count == 0 && column.dense.size() / count == column.width,
              "An array does not have one item for each row.");
      first_ = std::min(first_, column.offset);
      last_ = std::max(last_, column.offset + column.width - 1);
      bytes_ += column.dense.size();
    }
  }

  bool is_long() const { return bytes_ > 1 << 18; }

  // A block of rows at a time, field by field, so that each inner loop copies items of one size.
  void gather(Span<const i64> slots) const {
    constexpr i64 kBlock = 32;
    const char* sources[kBlock];
    for (i64 i = 0; i < std::min(kBlock, slots.size()); ++i) prefetch_record(slots[i]);
    for (i64 start = 0; start < slots.size(); start += kBlock) {
      const i64 count = std::min(kBlock, slots.size() - start);
      for (i64 i = 0; i < count; ++i) {
        sources[i] = record(slots[start + i]);
        if (start + kBlock + i < slots.size()) prefetch_record(slots[start + kBlock + i]);
      }
      for (const Column& c : columns_) {
        with_size(c.width, [&, offset = c.offset, target = c.dense.begin() + start * c.width](auto size) {
          for (i64 i = 0; i < count; ++i) std::memmove(target + i * size, sources[i] + offset, size);
        });
      }
    }
  }

  // Rows whose slot is negative are left out.
  void scatter(Span<const i64> slots) const {
    for (i64 i = 0; i < slots.size(); ++i) {
      if (slots[i] < 0) continue;
      char* target = record(slots[i]);
      for (const Column& c : columns_) {
        with_size(c.width, [&](auto size) { std::memmove(target + c.offset, c.dense.begin() + i * c.width, size); });
      }
    }
  }

 private:
  char* record(i64 slot) const {
    if (u64(slot) >= u64(rows_)) out_of_bounds();
    return table_ + slot * width_;
  }

  // Past the first few lines of a long record, the hardware's own prefetcher takes over.
  void prefetch_record(i64 slot) const {
    if (last_ < first_) return;
    const char* start = record(slot);
    const i64 last = std::min(last_, first_ + 511);
    for (i64 offset = first_; offset < last; offset += 64) prefetch(start + offset);
    prefetch(start + last);
  }

  // Flags and scalars are most of the fields, and a copy of constant size is one instruction.
  template <class Copy>
  static void with_size(i64 bytes, Copy copy) {
    if (bytes == 1) copy(std::integral_constant<size_t, 1>());
    else if (bytes == 4) copy(std::integral_constant<size_t, 4>());
    else if (bytes == 8) copy(std::integral_constant<size_t, 8>());
    else if (bytes == 16) copy(std::integral_constant<size_t, 16>());
    else if (bytes > 0) copy(size_t(bytes));
  }

  char* table_;
  i64 width_, rows_;
  const std::vector<Column>& columns_;
  i64 first_ = width_, last_ = -1, bytes_ = 0;
};

}  // namespace rl
