// The math functions of generated CPU kernels, named c_<name>. Their speed must not depend on the
// data.
//
// glibc's vector functions fall back on scalar code for a whole register if it holds NaN, inf, or a
// value near the end of a range, which is up to 30 times slower. On Intel CPUs, the powers of a
// tiny argument cost as much. So glibc never gets such a value: it is moved into range or replaced,
// and the result is corrected afterwards. SLEEF needs no such care, but is half as fast.
//
// A function that is costly only for huge arguments also has a form fast_<name>, which sets
// `needs_fallback` for those. The kernel then computes the pack again, with c_<name>.
#pragma once

#include "c_library.h"
#include "cpu_exp.h"
#include "cpu_fmod.h"
#include "cpu_log.h"
#include "cpu_sine.h"
#include "cpu_wide.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

template <class T>
constexpr T kNan = T(__builtin_nan(""));

#define TORCHOPS_MATH \
  template <class T>  \
  TORCHOPS_HOST T

// Each of these is one instruction, so the compiler's built-ins are best.
#define TORCHOPS_BUILT_IN(name)                                        \
  TORCHOPS_HOST f32 c_##name(f32 x) { return __builtin_##name##f(x); } \
  TORCHOPS_HOST f64 c_##name(f64 x) { return __builtin_##name(x); }
// clang-format off
TORCHOPS_BUILT_IN(floor); TORCHOPS_BUILT_IN(ceil); TORCHOPS_BUILT_IN(trunc);
TORCHOPS_BUILT_IN(rint); TORCHOPS_BUILT_IN(sqrt);
// clang-format on
#undef TORCHOPS_BUILT_IN

// glibc's sinh and cosh are given no argument of greater magnitude than this.
template <class T>
constexpr T kExpLimit = by_precision<T>(80, 700);

// Evaluates a function that grows as e^|x|. Past kExpLimit, it is evaluated 32 nearer to 0 and
// multiplied by e^32. A tiny x gives `near_zero`.
template <class T, class F>
TORCHOPS_HOST T with_exp_scaling(T x, T near_zero, F function) {
  constexpr T shift = 32, factor = T(78962960182680.695);
  const T abs_value = magnitude(x);
  const bool is_near = abs_value <= kExpLimit<T>;
  const T within = copy_sign(min_of(abs_value - zero_if(is_near, shift), kExpLimit<T>), x);
  const T y = function(is_tiny(x) ? T(1) : within) * (is_near ? T(1) : factor);
  return or_nan(x != x, is_tiny(x) ? near_zero : y);
}

#define TORCHOPS_OF(name) [](auto a) __attribute__((always_inline)) { return libc::name(a); }

TORCHOPS_MATH c_sinh(T x) { return with_exp_scaling(x, x, TORCHOPS_OF(sinh)); }
TORCHOPS_MATH c_cosh(T x) { return with_exp_scaling(x, T(1), TORCHOPS_OF(cosh)); }

// Returns `function(x)` if `is_regular`, and else `otherwise`. In that case the function is given
// `safe`, which is any argument on its fast path.
template <class T, class F>
TORCHOPS_HOST T where_regular(bool is_regular, T x, T safe, T otherwise, F function) {
  const T y = function(is_regular ? x : safe);
  return is_regular ? y : otherwise;
}

// Defines c_<name>, which is `near_zero` for a tiny x, glibc's result where `is_regular`, and else
// `otherwise`. As with sin, a huge finite argument of tan still takes glibc's scalar path.
#define TORCHOPS_WHERE(name, near_zero, is_regular, otherwise)                              \
  TORCHOPS_MATH c_##name(T x) {                                                             \
    const T mended = is_tiny(x) ? T(near_zero) : T(otherwise);                              \
    return where_regular<T>((is_regular) & !is_tiny(x), x, 0.5, mended, TORCHOPS_OF(name)); \
  }
// clang-format off
TORCHOPS_WHERE(tan,   x, magnitude(x) < kInf<T>,   kNan<T>);
TORCHOPS_WHERE(asin,  x, magnitude(x) <= 1,        kNan<T>);
TORCHOPS_WHERE(acos,  1.5707963267948966, magnitude(x) <= 1, kNan<T>);
TORCHOPS_WHERE(atan,  x, true,                     x);
TORCHOPS_WHERE(atanh, x, magnitude(x) < 1,         magnitude(x) == 1 ? copy_sign(kInf<T>, x) : kNan<T>);
TORCHOPS_WHERE(asinh, x, magnitude(x) < kInf<T>,   x);
TORCHOPS_WHERE(erfc,  1, x <= by_precision<T>(10.1, 27.3), or_nan(x != x, T(0)));
// clang-format on
#undef TORCHOPS_WHERE

TORCHOPS_MATH c_acosh(T x) {
  const T otherwise = x >= 1 ? zero_if(x == 1, x) : kNan<T>;
  return where_regular((x > 1) & (x < kInf<T>), x, T(2), otherwise, TORCHOPS_OF(acosh));
}

TORCHOPS_HOST f64 c_erf(f64 x) { return libc::erf(x); }

// If either argument is inf, only the signs and which are inf matter, so ±1 replaces inf and ±0 a
// finite value.
TORCHOPS_MATH c_atan2(T a, T b) {
  const bool a_finite = magnitude(a) < kInf<T>, b_finite = magnitude(b) < kInf<T>;
  const T y = libc::atan2(a_finite & b_finite ? a : copy_sign(a_finite ? T(0) : T(1), a),
                          a_finite & b_finite ? b : copy_sign(b_finite ? T(0) : T(1), b));
  return or_nan((a != a) | (b != b), y);
}

TORCHOPS_MATH c_hypot(T a, T b) {
  const T x = magnitude(a), y = magnitude(b);
  const bool is_regular = (x < kInf<T>)&(y < kInf<T>)&((x > 0) | (y > 0));
  const T length = libc::hypot(is_regular ? x : T(1), is_regular ? y : T(1));
  return is_regular ? length : (x == kInf<T>) | (y == kInf<T>) ? kInf<T> : x + y;
}

// Returns pow(abs_value, b) for a base that is not negative, as exp(b log(abs_value)). In float64,
// neither step leaves its range or loses a digit that float32 keeps.
TORCHOPS_HOST f32 power_of_abs(f32 abs_value, f32 b) {
  const f64 log = approximate_log(abs_value);
  const f32 rough = b * exponent_or_special(abs_value, f32(log));
  const bool is_finite = magnitude(rough) < 110;
  const f32 y = f32(approximate_exp(f64(b) * log));
  return is_finite ? y : zero_if(rough < 0, rough * kInf<f32>);
}

TORCHOPS_HOST f64 power_of_abs(f64 abs_value, f64 b) {
  const bool is_regular = (abs_value > 0) & (abs_value < kInf<f64>)&(magnitude(b) < kInf<f64>);
  const f64 y = libc::pow(is_regular ? abs_value : 1, is_regular ? b : 1);
  const f64 direction = (abs_value - 1) * b;
  return is_regular ? y : direction > 0 ? kInf<f64> : direction < 0 ? 0 : kNan<f64>;
}

TORCHOPS_MATH c_pow(T a, T b) {
  const T abs_value = magnitude(a), of_abs = power_of_abs(abs_value, b);
  const T y = (b == 0) | (a == 1) | ((abs_value == 1) & (b == b)) ? T(1) : of_abs;
  const bool is_whole = c_rint(b) == b, is_odd = is_whole & (c_rint(b / 2) != b / 2);
  const T with_sign = is_odd ? copy_sign(y, a) : y;
  return or_nan((a < 0) & (a > -kInf<T>)&!is_whole, with_sign);
}

#undef TORCHOPS_OF
#undef TORCHOPS_MATH

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
