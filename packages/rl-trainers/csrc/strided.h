// Walking through strided memory: copies, elementwise formulas, gathers and scatters.
#pragma once

#if defined(__SSE2__) || defined(_M_X64)
#include <immintrin.h>
#define HAS_SSE
#endif

#include "functions.h"

namespace executor {
namespace {

template <class T>
struct Matrix {
  T* data;
  Size row, column;  // strides

  T& operator()(Size i, Size j) const { return data[i * row + j * column]; }
  Matrix from(Size i, Size j) const { return {data + i * row + j * column, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

template <class T>
void copy_matrix(Size rows, Size columns, Matrix<T> to, Matrix<const T> from) {
  if (columns >= 8 && to.column == 1 && from.column <= 1) {
    for (Size i = 0; i < rows; ++i) {
      T* const out = &to(i, 0);
      const T *const in = &from(i, 0), first = *in;
      if (from.column == 0) {
        INDEPENDENT
        for (Size j = 0; j < columns; ++j) out[j] = first;
      } else {
        INDEPENDENT
        for (Size j = 0; j < columns; ++j) out[j] = in[j];
      }
    }
    return;
  }
  Size done = 0;
#ifdef HAS_SSE
  if (sizeof(T) == 4 && to.column == 1 && from.row == 1 && rows >= 4) {
    for (; done + 4 <= columns; done += 4)
      for (Size start = 0; start < rows; start += 4) {
        const Size i = least(start, rows - 4);
        const auto load = [&](Size j) { return _mm_loadu_ps((const float*)&from(i, done + j)); };
        __m128 part[] = {load(0), load(1), load(2), load(3)};
        _MM_TRANSPOSE4_PS(part[0], part[1], part[2], part[3]);
        for (Size j = 0; j < 4; ++j) _mm_storeu_ps((float*)&to(i + j, done), part[j]);
      }
  }
#endif
  if (columns - done < 8 && rows > columns - done) {
    for (Size j = done; j < columns; ++j)
      for (Size i = 0; i < rows; ++i) to(i, j) = from(i, j);
  } else {
    for (Size i = 0; i < rows; ++i)
      for (Size j = done; j < columns; ++j) to(i, j) = from(i, j);
  }
}

// Calls `work` with a value of the unsigned type of that size.
template <class Work>
inline void by_size(int item_size, Work work) {
  if (item_size == 4) work(std::uint32_t{});
  else if (item_size == 8) work(std::uint64_t{});
  else if (item_size == 1) work(std::uint8_t{});
  else work(std::uint16_t{});
}

void copy_items(int item_size, Size rows, Size columns, Matrix<char> to, Matrix<char> from) {
  by_size(item_size, [&]<class T>(T) {
    copy_matrix<T>(rows, columns, {(T*)to.data, to.row, to.column}, {(const T*)from.data, from.row, from.column});
  });
}

// Counts through the dimensions before a shape's last two.
struct Position {
  const Shape& shape;
  Size at[kMaxRank - 2] = {};

  bool advance() {
    for (int dim = shape.rank - 3; dim >= 0; --dim) {
      if (++at[dim] < shape.sizes[dim]) return true;
      at[dim] = 0;
    }
    return false;
  }

  // The operand's matrix at this position, from element (i, j) on. Its strides count elements.
  Matrix<char> of(const Operand& operand, char* const* blocks, Size i = 0, Size j = 0) const {
    const Size row = operand.strides[shape.rank - 2], column = operand.strides[shape.rank - 1];
    Size offset = i * row + j * column;
    for (int dim = 0; dim < shape.rank - 2; ++dim) offset += at[dim] * operand.strides[dim];
    return {blocks[operand.place.block] + operand.place.offset + offset * operand.item_size, row, column};
  }
};

void run_map(const Map& map, char* const* blocks, Scratch& scratch) {
  const Size rows = map.shape.sizes[map.shape.rank - 2], columns = map.shape.sizes[map.shape.rank - 1];
  const Operand* const operands = map.operands;
  Position position{map.shape};
  if (map.step_count == 0) {
    do copy_items(operands[0].item_size, rows, columns, position.of(operands[0], blocks), position.of(operands[1], blocks));
    while (position.advance());
    return;
  }
  const auto own = [&](int index) { return scratch.registers + index * kRegisterBytes; };
  char *registers[kMaxRegisters], *loaded_from[kMaxRegisters];
  Size loaded[kMaxRegisters];
  for (int index = 0; index < map.operand_count; ++index) loaded_from[index] = nullptr;
  const Size most_rows = rows == 1 || columns > kBlock / 2 ? 1 : kBlock / columns;
  do {
    for (Size i = 0; i < rows; i += most_rows)
      for (Size j = 0; j < columns; j += kBlock) {
        const Size height = least(most_rows, rows - i), width = least(kBlock, columns - j), count = height * width;
        for (int index = 0; index < map.operand_count; ++index) {
          const Matrix<char> part = position.of(operands[index], blocks, i, j);
          const bool contiguous = (part.column == 1 || width == 1) && (height == 1 || part.row == width);
          registers[index] = contiguous ? part.data : own(index);
          // What is broadcast is the same in block after block.
          if (contiguous || index == 0 || (loaded_from[index] == part.data && loaded[index] >= count)) continue;
          copy_items(operands[index].item_size, height, width, {own(index), width, 1}, part);
          loaded_from[index] = part.data, loaded[index] = count;
        }
        for (const Step* step = map.steps; step < map.steps + map.step_count; ++step) {
          if (step->out >= map.operand_count) registers[step->out] = own(step->out);
          step->function(count, registers[step->out], registers[step->in[0]], registers[step->in[1]], registers[step->in[2]]);
        }
        if (registers[0] == own(0))
          copy_items(operands[0].item_size, height, width, position.of(operands[0], blocks, i, j), {own(0), width, 1});
      }
  } while (position.advance());
}

template <class T, class Move>
void move_indexed(const Index& instruction, char* const* blocks, Move move) {
  const Shape& shape = instruction.shape;
  const Size rows = shape.sizes[shape.rank - 2], columns = shape.sizes[shape.rank - 1];
  const Size step = instruction.step, limit = instruction.limit;
  Position position{shape};
  const auto typed = [&]<class Item>(const Operand& operand, Item) {
    const Matrix<char> part = position.of(operand, blocks);
    return Matrix<Item>{(Item*)part.data, part.row, part.column};
  };
  do {
    const Matrix<T> values = typed(instruction.values, T{}), table = typed(instruction.table, T{});
    const Matrix<Whole> indices = typed(instruction.index, Whole{});
    const auto offset = [&](Size i, Size j) {
      const Whole index = indices(i, j);
      if (Wrapping(index) >= Wrapping(limit)) fail_index(index, limit);
      return index * step;
    };
    for (Size i = 0; i < rows; ++i) {
      if (indices.column == 0 && values.column == 1 && table.column == 1) {
        T *const value = &values(i, 0), *const entry = &table(i, 0) + offset(i, 0);
        for (Size j = 0; j < columns; ++j) move(value[j], entry[j]);
      } else {
        for (Size j = 0; j < columns; ++j) move(values(i, j), (&table(i, j))[offset(i, j)]);
      }
    }
  } while (position.advance());
}

void run_index(const Index& index, char* const* blocks) {
  const auto add = []<class T>(T value, T& entry) { entry = sum_of(entry, value); };
  if (index.direction == Direction::add_float32) return move_indexed<float>(index, blocks, add);
  if (index.direction == Direction::add_float64) return move_indexed<double>(index, blocks, add);
  if (index.direction == Direction::add_int64) return move_indexed<Whole>(index, blocks, add);
  by_size(index.values.item_size, [&]<class T>(T) {
    if (index.direction == Direction::gather) move_indexed<T>(index, blocks, [](T& value, T entry) { value = entry; });
    else move_indexed<T>(index, blocks, [](T value, T& entry) { entry = value; });
  });
}

}  // namespace
}  // namespace executor
