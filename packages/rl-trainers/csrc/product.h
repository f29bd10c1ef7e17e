// Products of small float32 matrices with any strides, in tiles whose sums stay in vector registers.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "strided.h"

#if defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif

namespace executor {
namespace {

// `rectified` keeps NaN.
#if defined(__AVX512F__)
using Vector = __m512;
constexpr int kTileVectors = 4;
inline Vector splat(float x) { return _mm512_set1_ps(x); }
inline Vector plus_product(Vector sum, Vector a, Vector b) { return _mm512_fmadd_ps(a, b, sum); }
inline Vector rectified(Vector x) { return _mm512_max_ps(splat(0), x); }
#elif defined(__AVX2__)
using Vector = __m256;
constexpr int kTileVectors = 2;
inline Vector splat(float x) { return _mm256_set1_ps(x); }
inline Vector plus_product(Vector sum, Vector a, Vector b) { return _mm256_fmadd_ps(a, b, sum); }
inline Vector rectified(Vector x) { return _mm256_max_ps(splat(0), x); }
#elif defined(HAS_SSE)
using Vector = __m128;
constexpr int kTileVectors = 2;
inline Vector splat(float x) { return _mm_set1_ps(x); }
inline Vector plus_product(Vector sum, Vector a, Vector b) { return _mm_add_ps(_mm_mul_ps(a, b), sum); }
inline Vector rectified(Vector x) { return _mm_max_ps(splat(0), x); }
#elif defined(__aarch64__)
using Vector = float32x4_t;
constexpr int kTileVectors = 4;
inline Vector splat(float x) { return vdupq_n_f32(x); }
inline Vector plus_product(Vector sum, Vector a, Vector b) { return vfmaq_f32(sum, a, b); }
inline Vector rectified(Vector x) { return vmaxq_f32(splat(0), x); }
#else
using Vector = float;
constexpr int kTileVectors = 2;
inline Vector splat(float x) { return x; }
inline Vector plus_product(Vector sum, Vector a, Vector b) { return a * b + sum; }
inline Vector rectified(Vector x) { return 0 > x ? 0 : x; }
#endif

constexpr Size kLanes = sizeof(Vector) / sizeof(float), kTileRows = 6, kTileColumns = kTileVectors * kLanes;
// How much of `b` is packed at a time, and how many rows of `a` go through all of that before the next ones.
constexpr Size kPackedDepth = 256, kPackedColumns = kPackedFloats / kPackedDepth, kBandRows = 8 * kTileRows;
// Up to this many rows or columns, dot products beat tiles.
constexpr Size kThin = 4;

inline Vector load(const float* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { memcpy(to, &vector, sizeof vector); }

using Input = Matrix<const float>;

// out = start + a @ b, where `start` may be null.
struct Terms {
  Matrix<float> out;
  Input a, b, start;
  bool rectify;

  Terms transposed() const { return {out.transposed(), b.transposed(), a.transposed(), start.transposed(), rectify}; }

  void finish(Size i, Size j, float sum) const {
    sum = start.data ? sum + start(i, j) : sum;
    out(i, j) = rectify && 0 > sum ? 0 : sum;
  }
};

// The tile from (i, j) on. The rows of `b` are contiguous, and hold whole vectors even past `columns`.
template <int Rows, int Vectors>
void tile(const Terms& terms, Size i, Size j, Size columns, Size depth, const float* b, Size b_row) {
  Vector sums[Rows][Vectors];
  const bool whole = columns == Vectors * kLanes && terms.out.column == 1 && (!terms.start.data || terms.start.column == 1);
  const float* const start = whole && terms.start.data ? &terms.start(i, j) : nullptr;
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = start ? load(start + r * terms.start.row + v * kLanes) : splat(0);
  const float* a = &terms.a(i, 0);
  const Size a_row = terms.a.row, a_column = terms.a.column;
  for (Size k = 0; k < depth; ++k, a += a_column, b += b_row) {
    Vector row[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) row[v] = load(b + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Vector factor = splat(a[r * a_row]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = plus_product(sums[r][v], factor, row[v]);
    }
  }
  float part[Rows * Vectors * kLanes];
  float* const out = whole ? &terms.out(i, j) : part;
  const Size out_row = whole ? terms.out.row : Vectors * kLanes;
  if (whole && terms.rectify) {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = rectified(sums[r][v]);
  }
  UNROLLED for (int r = 0; r < Rows; ++r)
    UNROLLED for (int v = 0; v < Vectors; ++v) store(out + r * out_row + v * kLanes, sums[r][v]);
  if (whole) return;
  for (Size r = 0; r < Rows; ++r)
    for (Size c = 0; c < columns; ++c) terms.finish(i + r, j + c, part[r * out_row + c]);
}

template <int Rows = kTileRows, int Vectors = kTileVectors, class... Rest>
inline void tile_of(Size rows, Size vectors, const Rest&... rest) {
  if constexpr (Rows > 1)
    if (rows < Rows) return tile_of<Rows - 1, Vectors>(rows, vectors, rest...);
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return tile_of<Rows, Vectors - 1>(rows, vectors, rest...);
  tile<Rows, Vectors>(rest...);
}

void pack_panel(Size depth, Size columns, float* panel, Input b) {
  if (b.column == 1 && columns == kTileColumns) {
    for (Size k = 0; k < depth; ++k) memcpy(panel + k * kTileColumns, &b(k, 0), sizeof(float) * kTileColumns);
    return;
  }
  if (columns < kTileColumns) memset(panel, 0, sizeof(float) * depth * kTileColumns);
  copy_matrix<float>(depth, columns, {panel, kTileColumns, 1}, b);
}

// `b` is small enough to be packed whole.
void by_panels(const Terms& terms, Size rows, Size columns, Size depth, float* packed) {
  // A panel is read in place if few tiles use it, or if all of `b` stays in the first cache.
  const bool in_place = terms.b.column == 1 && (rows <= 2 * kTileRows || depth * terms.b.row <= 4096);
  const auto is_packed = [&](Size width) { return !in_place || width % kLanes; };
  for (Size j = 0; j < columns; j += kTileColumns)
    if (const Size width = least(kTileColumns, columns - j); is_packed(width))
      pack_panel(depth, width, packed + j * depth, terms.b.from(0, j));
  for (Size band = 0; band < rows; band += kBandRows)
    for (Size j = 0; j < columns; j += kTileColumns) {
      const Size width = least(kTileColumns, columns - j), end = least(band + kBandRows, rows);
      const float* const panel = is_packed(width) ? packed + j * depth : &terms.b(0, j);
      const Size panel_row = is_packed(width) ? kTileColumns : terms.b.row;
      for (Size i = band; i < end; i += kTileRows)
        tile_of(end - i, (width + kLanes - 1) / kLanes, terms, i, j, width, depth, panel, panel_row);
    }
}

void by_tiles(const Terms& terms, Size rows, Size columns, Size depth, float* packed) {
  const Matrix<float> out = terms.out;
  // Where the rows of `a` are columns in memory, a shallow slice keeps them in the first cache.
  const Size slice = terms.a.column == 1 ? kPackedDepth : kPackedDepth / 4;
  for (Size j = 0; j < columns; j += kPackedColumns)
    for (Size k = 0; k < depth; k += slice) {
      const Input start = k ? Input{out.data, out.row, out.column} : terms.start;
      const Terms part{out.from(0, j), terms.a.from(0, k), terms.b.from(k, j), start.data ? start.from(0, j) : start,
                       terms.rectify && k + slice >= depth};
      by_panels(part, rows, least(kPackedColumns, columns - j), least(slice, depth - k), packed);
    }
}

inline float sum_of_lanes(Vector vector) {
  float lanes[kLanes];
  store(lanes, vector);
  UNROLLED for (Size half = kLanes / 2; half > 0; half /= 2)
    UNROLLED for (Size lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

template <int Rows>
inline void dots(const Terms& terms, Size i, Size j, Size depth, const float* column) {
  Vector sums[Rows];
  const float* const a = &terms.a(i, 0);
  const Size a_row = terms.a.row;
  UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = splat(0);
  Size k = 0;
  for (; k + kLanes <= depth; k += kLanes)
    UNROLLED for (int r = 0; r < Rows; ++r) sums[r] = plus_product(sums[r], load(a + r * a_row + k), load(column + k));
  UNROLLED for (int r = 0; r < Rows; ++r) {
    float sum = sum_of_lanes(sums[r]);
    for (Size rest = k; rest < depth; ++rest) sum += a[r * a_row + rest] * column[rest];
    terms.finish(i + r, j, sum);
  }
}

// For few columns, and contiguous rows of `a`.
void by_dots(const Terms& terms, Size rows, Size columns, Size depth, float* packed) {
  copy_matrix<float>(columns, depth, {packed, depth, 1}, terms.b.transposed());
  Size i = 0;
  for (; i + 4 <= rows; i += 4)
    for (Size j = 0; j < columns; ++j) dots<4>(terms, i, j, depth, packed + j * depth);
  for (; i < rows; ++i)
    for (Size j = 0; j < columns; ++j) dots<1>(terms, i, j, depth, packed + j * depth);
}

void multiply(const Terms& terms, Size rows, Size columns, Size depth, float* packed) {
  const bool dots_fit = depth >= 2 * kLanes && depth * kThin <= kPackedFloats;
  if (dots_fit && columns <= kThin && terms.a.column == 1) return by_dots(terms, rows, columns, depth, packed);
  if (dots_fit && rows <= kThin && terms.b.row == 1 && terms.b.column != 1)
    return by_dots(terms.transposed(), columns, rows, depth, packed);
  // Vectors run along the columns, so those should be many, and side by side in the result.
  const bool turn = columns < kLanes ? rows > columns : terms.out.column != 1 && rows >= kLanes;
  if (turn) return by_tiles(terms.transposed(), columns, rows, depth, packed);
  by_tiles(terms, rows, columns, depth, packed);
}

void run_product(const Product& product, char* const* blocks, Scratch& scratch) {
  for (Size number = 0; number < product.batch; ++number) {
    const auto matrix = [&](const Operand& operand) {
      float* const data = (float*)(blocks[operand.place.block] + operand.place.offset);
      return Matrix<float>{data + number * operand.strides[0], operand.strides[1], operand.strides[2]};
    };
    const auto input = [&](const Operand& operand) { return Input{matrix(operand).data, operand.strides[1], operand.strides[2]}; };
    const Input start = product.has_start ? input(product.start) : Input{nullptr, 0, 0};
    const Terms terms{matrix(product.out), input(product.a), input(product.b), start, product.rectify};
    multiply(terms, product.rows, product.columns, product.depth, scratch.packed);
  }
}

}  // namespace
}  // namespace executor
