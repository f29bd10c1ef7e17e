// The executor's instructions, as plain data, and the kernels that one instruction set offers for them.
// kernels.cpp is compiled once for each instruction set, so nothing here may be an inline function.
#pragma once

#include <cstdint>

namespace executor {

using Size = std::int64_t;

// Booleans are bytes of 0 or 1.
enum class Type : std::uint8_t { float32, float64, int64, int32, int16, int8, uint8 };

constexpr int kMaxRank = 8;
constexpr int kMaxRegisters = 48;
// Elements that a map takes through all its steps at a time, so that they stay in the first cache.
constexpr Size kBlock = 512;
// The padding keeps registers from sharing the cache's sets.
constexpr Size kRegisterBytes = kBlock * 8 + 192;
constexpr Size kPackedFloats = 256 * 256;

struct Scratch {
  alignas(64) char registers[kMaxRegisters * kRegisterBytes];
  alignas(64) float packed[kPackedFloats];
};

// A byte in one of a program's blocks of memory.
struct Place {
  int block;
  Size offset;
};

struct Operand {
  Place place;
  int item_size;
  Size strides[kMaxRank];  // in elements
};

// At least two dimensions, of which none is empty. The last two are a matrix's rows and columns.
struct Shape {
  int rank;
  Size sizes[kMaxRank];
};

using Function = void (*)(Size count, void* out, const void* a, const void* b, const void* c);

struct Step {
  Function function;
  std::uint8_t out, in[3];
};

// An elementwise formula. Register 0 is the result, the other operands follow, and then what steps compute.
// Without steps it copies operand 1.
struct Map {
  Shape shape;
  int operand_count, step_count;
  const Operand* operands;
  const Step* steps;
};

using Reducer = void (*)(Size outer, Size length, Size inner, void* out, const void* in);

// From contiguous [outer, length, inner] to contiguous [outer, inner].
struct Reduce {
  Reducer reducer;
  Size outer, length, inner;
  Place out, in;
};

// out = start + a @ b for each of a batch of float32 matrices. Strides are of batch, row and column.
struct Product {
  Size batch, rows, columns, depth;
  bool has_start, rectify;
  Operand out, a, b, start;
};

// One step of Adam on contiguous float32. As formulas it would take nine passes over the weights.
struct Adam {
  Size count;
  float mean_share, square_share, epsilon;
  Place weight, gradient, mean, square;
  // Three floats: the gradient's factor, the step's size, and the factor that unbiases the root of `square`.
  Place factors;
};

enum class Direction : std::uint8_t { gather, scatter, add_float32, add_float64, add_int64 };

// Moves each element between `values` and the place in `table` that lies `index * step` elements further.
struct Index {
  Shape shape;
  Direction direction;
  Size step, limit;
  Operand values, index, table;
};

struct Signature {
  const char* name;
  Type out;
  int arity;
  Type in[3];
};

struct Catalogue {
  virtual void add(const Signature& signature, Function function) = 0;
  virtual void add(const Signature& signature, Reducer reducer) = 0;
  virtual ~Catalogue();
};

struct Kernels {
  void (*list)(Catalogue& catalogue);
  void (*map)(const Map& map, char* const* blocks, Scratch& scratch);
  void (*product)(const Product& product, char* const* blocks, Scratch& scratch);
  void (*index)(const Index& index, char* const* blocks);
  void (*adam)(const Adam& adam, char* const* blocks);
};

extern const Kernels kernels_plain, kernels_avx2, kernels_avx512;

[[noreturn]] void fail_index(Size index, Size limit);
[[noreturn]] void fail_division();

}  // namespace executor
