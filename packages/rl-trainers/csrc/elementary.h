// Elementary functions of float32 without branches or calls, so that a compiler vectorises loops over them.
// They stay within a few units in the last place, and NaN gives NaN.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

namespace executor {
namespace {

#if defined(__FMA__) || defined(__AVX2__) || defined(__aarch64__)
inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
#else
inline float multiply_add(float a, float b, float c) { return a * b + c; }
#endif
inline double multiply_add(double a, double b, double c) { return a * b + c; }

template <class To, class From>
inline To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Coefficients go from the constant term upwards.
inline float polynomial(float, float constant) { return constant; }
template <class... Rest>
inline float polynomial(float x, float constant, Rest... rest) {
  return multiply_add(polynomial(x, rest...), x, constant);
}

inline float at_most(float x, float high) { return high < x ? high : x; }
inline float clamped(float x, float low, float high) { return at_most(low > x ? low : x, high); }

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this rounds to a whole number, and leaves that number in the low bits.
constexpr float kRounder = 12582912.0f;

// exp(x) = 2^twos * (1 + rest)
struct Exponential {
  std::uint32_t twos;
  float rest;
};

inline Exponential exponential(float x) {
  const float rounded = multiply_add(x, 1.44269504f, kRounder), twos = rounded - kRounder;
  const float r = multiply_add(twos, -kLn2Low, multiply_add(twos, -kLn2High, x));
  const float tail = polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  return {bits_as<std::uint32_t>(rounded) - bits_as<std::uint32_t>(kRounder), multiply_add(r * r, tail, r)};
}

inline float power_of_two(std::uint32_t twos) { return bits_as<float>((twos + 127) << 23); }

inline float exp_of(float x) {
  const auto [twos, rest] = exponential(clamped(x, -105.f, 89.f));
  // In two halves, since the whole power may not fit in a float.
  const auto half = static_cast<std::uint32_t>(static_cast<std::int32_t>(twos) >> 1);
  return (1 + rest) * power_of_two(half) * power_of_two(twos - half);
}

inline float expm1_of(float x) {
  const auto [twos, rest] = exponential(clamped(x, -30.f, 89.f));
  const float half = power_of_two(twos - 1);
  return twos == 0 ? rest : 2 * multiply_add(half, rest, half - 0.5f);
}

inline float tanh_of(float given) {
  // A minimax fit of tanh(x) / x up to 9.2, where tanh rounds to 1. From there to 10 the fit exceeds 1.
  const float x = at_most(fabsf(given), 10.f), square = x * x;
  const float above = polynomial(square, 1.f, 0.133709893f, 0.00348356133f, 2.0407193e-05f, 1.3067913e-08f);
  const float below = polynomial(square, 1.f, 0.467043072f, 0.0258315001f, 0.000326579146f, 7.6606517e-07f);
  return copysignf(at_most(x * above / below, 1.f), given);
}

inline float log_of(float x) {
  const bool subnormal = x < 1.17549435e-38f;
  const float scaled = subnormal ? x * 8388608.f : x;
  // x = 2^twos * mantissa, with the mantissa between the root of 1/2 and that of 2.
  const std::uint32_t root_half = 0x3f3504f3, moved = bits_as<std::uint32_t>(scaled) - root_half;
  const float twos = static_cast<float>(static_cast<std::int32_t>(moved) >> 23) - (subnormal ? 23.f : 0.f);
  const float mantissa = bits_as<float>((moved & 0x7fffff) + root_half);
  const float s = (mantissa - 1) / (mantissa + 1);
  const float series = s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  float result = multiply_add(twos, kLn2High, multiply_add(twos, kLn2Low, series));
  result = x < INFINITY ? result : x;
  result = x == 0 ? -INFINITY : result;
  return x < 0 ? NAN : result;
}

inline float log1p_of(float x) {
  // The quotient undoes the rounding of the sum.
  const float sum = 1 + x, result = log_of(sum) * (x / (sum - 1));
  return (sum == 1) | (sum == INFINITY) ? x : result;
}

inline float erf_of(float x) {
  // Abramowitz and Stegun, 7.1.26, and near 0 the Taylor series, which keeps the relative error small.
  const float t = 1 / multiply_add(0.3275911f, fabsf(x), 1.f), square = x * x;
  const float tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const float series = polynomial(square, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f, 1 / 9360.f);
  const float large = copysignf(1 - tail * exp_of(-square), x);
  return square < 0.36f ? 1.12837917f * x * series : large;
}

inline float sqrt_of(float x) { return sqrtf(x); }
inline float abs_of(float x) { return fabsf(x); }
inline float floor_of(float x) { return floorf(x); }
inline float round_of(float x) { return rintf(x); }

inline double exp_of(double x) { return exp(x); }
inline double expm1_of(double x) { return expm1(x); }
inline double tanh_of(double x) { return tanh(x); }
inline double log_of(double x) { return log(x); }
inline double log1p_of(double x) { return log1p(x); }
inline double erf_of(double x) { return erf(x); }
inline double sqrt_of(double x) { return sqrt(x); }
inline double abs_of(double x) { return fabs(x); }
inline double floor_of(double x) { return floor(x); }
inline double round_of(double x) { return rint(x); }

}  // namespace
}  // namespace executor
