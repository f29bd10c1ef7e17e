// The elementwise functions and the reductions, by name and types, and Adam's step.
#pragma once

#include <type_traits>

#include "elementary.h"
#include "instructions.h"

// A result is either an argument itself or apart from all of them.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(__GNUC__)
#define INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#else
#define INDEPENDENT __pragma(loop(ivdep))
#endif

namespace executor {
namespace {

using Flag = std::uint8_t;
using Whole = std::int64_t;
// Overflow wraps round, as it does in torch.
using Wrapping = std::uint64_t;

template <class T>
constexpr Type type_of = std::is_same_v<T, float>          ? Type::float32
                         : std::is_same_v<T, double>       ? Type::float64
                         : std::is_same_v<T, Whole>        ? Type::int64
                         : std::is_same_v<T, std::int32_t> ? Type::int32
                         : std::is_same_v<T, std::int16_t> ? Type::int16
                         : std::is_same_v<T, std::int8_t>  ? Type::int8
                                                           : Type::uint8;

template <class T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>, Wrapping, T>;

template <class T>
inline T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T>
inline T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T>
inline T sum_of(T a, T b) { return static_cast<T>(Arithmetic<T>(a) + Arithmetic<T>(b)); }
inline Size least(Size a, Size b) { return a < b ? a : b; }

template <class F, class Out, class A, class B = void, class C = void>
void apply(Size count, void* out, const void* a, const void* b, const void* c) {
  const A* const x = static_cast<const A*>(a);
  [[maybe_unused]] const B* const y = static_cast<const B*>(b);
  [[maybe_unused]] const C* const z = static_cast<const C*>(c);
  Out* const result = static_cast<Out*>(out);
  INDEPENDENT
  for (Size i = 0; i < count; ++i) {
    if constexpr (std::is_void_v<B>) result[i] = static_cast<Out>(F{}(x[i]));
    else if constexpr (std::is_void_v<C>) result[i] = static_cast<Out>(F{}(x[i], y[i]));
    else result[i] = static_cast<Out>(F{}(x[i], y[i], z[i]));
  }
}

template <class Out, class... In, class F>
void define(Catalogue& catalogue, const char* name, F) {
  catalogue.add({name, type_of<Out>, sizeof...(In), {type_of<In>...}}, Function{apply<F, Out, In...>});
}

template <class From, class... To>
void list_casts(Catalogue& to) {
  (define<To, From>(to, "cast", [](From x) {
     if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>)
       return static_cast<To>(abs_of(x) < From(9.2e18) ? static_cast<Whole>(x) : INT64_MIN);
     else
       return static_cast<To>(x);
   }), ...);
}

template <class T>
void list_ordered(Catalogue& to) {
  define<Flag, T, T>(to, "eq", [](T a, T b) { return a == b; });
  define<Flag, T, T>(to, "ne", [](T a, T b) { return a != b; });
  define<Flag, T, T>(to, "lt", [](T a, T b) { return a < b; });
  define<Flag, T, T>(to, "le", [](T a, T b) { return a <= b; });
  define<T, T, T>(to, "maximum", [](T a, T b) { return larger(a, b); });
  define<T, T, T>(to, "minimum", [](T a, T b) { return smaller(a, b); });
  define<T, Flag, T, T>(to, "where", [](Flag chosen, T a, T b) { return chosen ? a : b; });
  define<T, T, T>(to, "add", [](T a, T b) { return sum_of(a, b); });
  define<T, T, T>(to, "sub", [](T a, T b) { return Arithmetic<T>(a) - Arithmetic<T>(b); });
  define<T, T, T>(to, "mul", [](T a, T b) { return Arithmetic<T>(a) * Arithmetic<T>(b); });
  define<T, T>(to, "neg", [](T x) { return -Arithmetic<T>(x); });
}

template <class T>
void list_bitwise(Catalogue& to) {
  define<T, T, T>(to, "and", [](T a, T b) { return a & b; });
  define<T, T, T>(to, "or", [](T a, T b) { return a | b; });
  define<T, T, T>(to, "xor", [](T a, T b) { return a ^ b; });
}

inline Whole remainder_of(Whole a, Whole b) {
  if (b == 0) fail_division();
  const Whole rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

void list_whole(Catalogue& to) {
  using T = Whole;
  define<T, T>(to, "abs", [](T x) { return x < 0 ? -Wrapping(x) : Wrapping(x); });
  define<T, T, T>(to, "remainder", [](T a, T b) { return remainder_of(a, b); });
  define<T, T, T>(to, "floor_divide", [](T a, T b) {
    if (b == 0) fail_division();
    return b == -1 ? T(-Wrapping(a)) : a / b - (a % b != 0 && (a < 0) != (b < 0));
  });
  // An index as Python takes it, where -1 is the last.
  define<T, T, T>(to, "position", [](T index, T limit) {
    if (limit <= 0 || index < -limit || index >= limit) fail_index(index, limit);
    return index < 0 ? index + limit : index;
  });
}

template <class T>
void list_real(Catalogue& to) {
  define<T, T>(to, "abs", [](T x) { return abs_of(x); });
  define<T, T>(to, "floor", [](T x) { return floor_of(x); });
  define<T, T>(to, "round", [](T x) { return round_of(x); });
  define<T, T>(to, "sqrt", [](T x) { return sqrt_of(x); });
  define<T, T>(to, "exp", [](T x) { return exp_of(x); });
  define<T, T>(to, "expm1", [](T x) { return expm1_of(x); });
  define<T, T>(to, "log", [](T x) { return log_of(x); });
  define<T, T>(to, "log1p", [](T x) { return log1p_of(x); });
  define<T, T>(to, "tanh", [](T x) { return tanh_of(x); });
  define<T, T>(to, "erf", [](T x) { return erf_of(x); });
  define<T, T>(to, "sin", [](T x) { return sin(double(x)); });
  define<T, T>(to, "cos", [](T x) { return cos(double(x)); });
  define<T, T>(to, "sigmoid", [](T x) { return 1 / (1 + exp_of(-x)); });
  define<T, T>(to, "relu", [](T x) { return 0 > x ? 0 : x; });
  define<T, T, T>(to, "div", [](T a, T b) { return a / b; });
  define<T, T, T>(to, "pow", [](T a, T b) { return pow(double(a), double(b)); });
  define<T, T, T>(to, "copysign", [](T a, T b) { return copysign(double(a), double(b)); });
  define<T, T, T>(to, "remainder", [](T a, T b) {
    const T rest = static_cast<T>(fmod(double(a), double(b)));
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  });
  define<T, T, T>(to, "relu_backward", [](T gradient, T x) { return x <= 0 ? 0 : gradient; });
  define<T, T, T>(to, "tanh_backward", [](T gradient, T y) { return gradient * multiply_add(-y, y, T(1)); });
  define<T, T, T, T>(to, "multiply_add", [](T a, T b, T c) { return multiply_add(a, b, c); });
  define<T, T, T, T>(to, "lerp", [](T start, T end, T share) {
    // From the nearer end, so that shares of 0 and 1 are exact.
    const bool near = abs_of(share) < T(0.5);
    return multiply_add(near ? share : share - 1, end - start, near ? start : end);
  });
}

// Folds `length` rows that lie `stride` apart into one of `Lanes` columns, which stay in registers.
template <class F, class T, int Lanes>
inline void fold_columns(Size length, Size stride, T* out, const T* in) {
  if (length > 512) {  // In halves, so that a long sum's rounding error stays small.
    T other[Lanes];
    fold_columns<F, T, Lanes>(length / 2, stride, out, in);
    fold_columns<F, T, Lanes>(length - length / 2, stride, other, in + length / 2 * stride);
    for (int lane = 0; lane < Lanes; ++lane) out[lane] = F{}(out[lane], other[lane]);
    return;
  }
  T total[Lanes];
  for (int lane = 0; lane < Lanes; ++lane) total[lane] = in[lane];
  for (Size row = 1; row < length; ++row)
    for (int lane = 0; lane < Lanes; ++lane) total[lane] = F{}(total[lane], in[row * stride + lane]);
  for (int lane = 0; lane < Lanes; ++lane) out[lane] = total[lane];
}

template <class F, class T>
inline T fold_row(Size length, const T* in) {
  T lanes[16];
  fold_columns<F, T, 16>(length / 16, 16, lanes, in);
  for (int lane = 0; lane < 8; ++lane) lanes[lane] = F{}(lanes[lane], lanes[lane + 8]);
  for (int lane = 0; lane < 4; ++lane) lanes[lane] = F{}(lanes[lane], lanes[lane + 4]);
  T total = F{}(F{}(lanes[0], lanes[2]), F{}(lanes[1], lanes[3]));
  for (Size i = length / 16 * 16; i < length; ++i) total = F{}(total, in[i]);
  return total;
}

template <class F, class T>
void fold(Size outer, Size length, Size inner, void* result, const void* source) {
  T* out = static_cast<T*>(result);
  const T* in = static_cast<const T*>(source);
  if (inner == 1 && length >= 16) {
    for (Size row = 0; row < outer; ++row) out[row] = fold_row<F>(length, in + row * length);
  } else if (inner == 1 && length == 2) {
    INDEPENDENT
    for (Size row = 0; row < outer; ++row) out[row] = F{}(in[2 * row], in[2 * row + 1]);
  } else if (inner == 1) {
    for (Size row = 0; row < outer; ++row) out[row] = in[row * length];
    for (Size i = 1; i < length; ++i)
      for (Size row = 0; row < outer; ++row) out[row] = F{}(out[row], in[row * length + i]);
  } else {
    for (; outer > 0; --outer, out += inner, in += length * inner) {
      Size at = 0;
      for (; at + 32 <= inner; at += 32) fold_columns<F, T, 32>(length, inner, out + at, in + at);
      for (; at + 8 <= inner; at += 8) fold_columns<F, T, 8>(length, inner, out + at, in + at);
      for (; at + 2 <= inner; at += 2) fold_columns<F, T, 2>(length, inner, out + at, in + at);
      if (at < inner) fold_columns<F, T, 1>(length, inner, out + at, in + at);
    }
  }
}

// The position of the first extreme. NaN counts as one.
template <class F, class T>
void locate(Size outer, Size length, Size inner, void* result, const void* source) {
  Whole* out = static_cast<Whole*>(result);
  for (Size group = 0; group < outer; ++group)
    for (Size column = 0; column < inner; ++column) {
      const T* in = static_cast<const T*>(source) + group * length * inner + column;
      T best = in[0];
      Whole found = 0;
      for (Size i = 1; i < length; ++i) {
        const T x = in[i * inner];
        const bool better = (F{}(x, best) | (x != x)) & (best == best);
        found += (i - found) * better;
        if (i + 1 < length) best = in[found * inner];
      }
      *out++ = found;
    }
}

template <class T>
void list_reducers(Catalogue& to) {
  const auto folding = [&]<class F>(const char* name, F) {
    to.add({name, type_of<T>, 1, {type_of<T>}}, Reducer{fold<F, T>});
  };
  const auto locating = [&]<class F>(const char* name, F) {
    to.add({name, Type::int64, 1, {type_of<T>}}, Reducer{locate<F, T>});
  };
  folding("sum", [](T a, T b) { return sum_of(a, b); });
  folding("amax", [](T a, T b) { return larger(a, b); });
  folding("amin", [](T a, T b) { return smaller(a, b); });
  locating("argmax", [](T a, T b) { return a > b; });
  locating("argmin", [](T a, T b) { return a < b; });
}

void run_adam(const Adam& adam, char* const* blocks) {
  const auto at = [&](Place place) { return (float*)(blocks[place.block] + place.offset); };
  float *const weight = at(adam.weight), *const mean = at(adam.mean), *const square = at(adam.square);
  const float *const given = at(adam.gradient), *const factors = at(adam.factors);
  const float shrink = factors[0], rate = factors[1], unbias = factors[2];
  const Adam settings = adam;
  INDEPENDENT
  for (Size i = 0; i < settings.count; ++i) {
    const float gradient = given[i] * shrink;
    mean[i] = multiply_add(settings.mean_share, gradient - mean[i], mean[i]);
    square[i] = multiply_add(settings.square_share, multiply_add(gradient, gradient, -square[i]), square[i]);
    weight[i] -= rate * mean[i] / multiply_add(sqrtf(square[i]), unbias, settings.epsilon);
  }
}

template <class... T>
void list_all_casts(Catalogue& to) {
  (list_casts<T, float, double, Whole, std::int32_t, std::int16_t, std::int8_t, Flag>(to), ...);
}

template <class... T>
void list_common(Catalogue& to) {
  ((list_ordered<T>(to), list_reducers<T>(to)), ...);
}

void list(Catalogue& to) {
  list_all_casts<float, double, Whole, std::int32_t, std::int16_t, std::int8_t, Flag>(to);
  list_common<float, double, Whole, Flag>(to);
  list_real<float>(to);
  list_real<double>(to);
  list_whole(to);
  list_bitwise<Whole>(to);
  list_bitwise<Flag>(to);
}

}  // namespace
}  // namespace executor
