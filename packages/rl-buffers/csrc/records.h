// Copies between a table of packed records and one dense array per field.
//
// All the fields of a row lie together, so a random row costs a few adjacent cache lines (or one page of a
// file) instead of one or two for every field.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "span.h"

namespace rl {

struct Column {
  i64 offset, width;  // In bytes, within a record.
  Span<char> dense;
};

class Records {
 public:
  Records(Span<char> table, i64 width, std::vector<Column> columns, i64 count)
      : table_(table.begin()), width_(width), rows_(width > 0 ? table.size() / width : 0), columns_(columns) {
    for (const Column& column : columns_) {
      require(column.offset >= 0 && column.width >= 0 && column.offset <= width && column.width <= width - column.offset,
              "A field lies outside its record.");
      require(count > 0 && column.dense.size() % count == 0 && column.dense.size() / count == column.width,
              "An array does not have one item for each row.");
      first_ = std::min(first_, column.offset);
      last_ = std::max(last_, column.offset + column.width - 1);
    }
  }

  void gather(Span<const i64> slots) const {
    constexpr i64 kAhead = 16;
    for (i64 i = 0; i < std::min(kAhead, slots.size()); ++i) prefetch_record(slots[i]);
    for (i64 i = 0; i < slots.size(); ++i) {
      if (i + kAhead < slots.size()) prefetch_record(slots[i + kAhead]);
      const char* source = record(slots[i]);
      for (const Column& c : columns_) copy(c.dense.begin() + i * c.width, source + c.offset, c.width);
    }
  }

  // Rows whose slot is negative are left out.
  void scatter(Span<const i64> slots) const {
    for (i64 i = 0; i < slots.size(); ++i) {
      if (slots[i] < 0) continue;
      char* target = record(slots[i]);
      for (const Column& c : columns_) copy(target + c.offset, c.dense.begin() + i * c.width, c.width);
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
  static void copy(char* target, const char* source, i64 bytes) {
    if (bytes == 1) std::memmove(target, source, 1);
    else if (bytes == 4) std::memmove(target, source, 4);
    else if (bytes == 8) std::memmove(target, source, 8);
    else if (bytes > 0) std::memmove(target, source, size_t(bytes));
  }

  char* table_;
  i64 width_, rows_;
  std::vector<Column> columns_;
  i64 first_ = width_, last_ = -1;
};

}  // namespace rl
