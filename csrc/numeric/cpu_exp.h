// exp, exp2, expm1, tanh and erf for generated CPU kernels. They are inline because every softmax
// and activation uses them, and a library call would spill the kernel's registers. exp is within 1
// ulp, and the others within 4.
#pragma once

#include "functions.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Returns `narrow` if T is float32, and `wide` if it is float64.
template <class T>
constexpr T by_precision(f64 narrow, f64 wide) {
  return T(sizeof(T) == 4 ? narrow : wide);
}

// Returns NaN if `is_nan`, and otherwise `value`. Setting every bit takes one instruction, whereas
// a select takes up to three.
template <class T>
TORCHOPS_HOST T or_nan(bool is_nan, T value) {
  using U = Unsigned<sizeof(T)>;
  return bit_cast<T>(bit_cast<U>(value) | -U(is_nan));
}

template <class T>
TORCHOPS_HOST T multiply_add(T a, T b, T c) {
  if constexpr (!Isa::has_fma) return a * b + c;
  else if constexpr (is_same<T, f32>) return __builtin_fmaf(a, b, c);
  else return __builtin_fma(a, b, c);
}

// Evaluates a polynomial by Horner's rule. The coefficients start with the constant term.
template <class T, class... Higher>
TORCHOPS_HOST T polynomial(T x, f64 constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return T(constant);
  else return multiply_add(polynomial(x, higher...), x, T(constant));
}

// Clamps `x` between a negative `low` and a positive `high`; NaN becomes one of the two.
template <class T>
TORCHOPS_HOST T bounded(T x, T low, T high) {
  if constexpr (is_same<T, f64>) {
    return min_of(max_of(x, low), high);
  } else {
    // Negative floats grow in magnitude as unsigned integers, and positive ones as signed integers.
    const i32 above_low = min_of(bit_cast<u32>(x), bit_cast<u32>(low));
    return bit_cast<f32>(min_of(above_low, bit_cast<i32>(high)));
  }
}

// Adding this to a small number rounds it to the nearest integer, and leaves that integer in the
// low bits of the sum.
template <class T>
constexpr T kRounder = by_precision<T>(0x1.8p23, 0x1.8p52);

// For an argument this near to 0, each function here rounds to the first term of its Taylor series.
template <class T>
TORCHOPS_HOST bool is_tiny(T x) {
  return magnitude(x) < by_precision<T>(0x1p-26, 0x1p-55);
}

// Approximates (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, with coefficients fitted for the least
// error.
template <class T>
TORCHOPS_HOST T exp_polynomial(T r) {
  if constexpr (is_same<T, f32>) {
    return polynomial(r, 0x1.fffffcp-2, 0x1.555492p-3, 0x1.5558f2p-5, 0x1.123a0ap-7,
                      0x1.6a23f2p-10);
  } else {
    return polynomial(r, 0x1.0000000000001p-1, 0x1.5555555555556p-3, 0x1.5555555553d63p-5,
                      0x1.11111111109b3p-7, 0x1.6c16c1788bd90p-10, 0x1.a01a01a7c41d5p-13,
                      0x1.a019b90d2ae7ap-16, 0x1.71de0dae63bb3p-19, 0x1.289185613a3d6p-22,
                      0x1.af38a9b0ec855p-26);
  }
}

// The range reduction writes x as n ln(2) + r for an integer n. `rounded` is n plus kRounder.
template <class T>
struct Reduced {
  T rounded, r;
};

template <class T>
TORCHOPS_HOST Reduced<T> range_reduce(T x) {
  const T rounded = multiply_add(x, T(0x1.71547652b82fep0), kRounder<T>);
  const T n = rounded - kRounder<T>;
  // This is Cody-Waite reduction: ln(2) is split in two, and n times the first part is exact.
  const T rough = multiply_add(n, by_precision<T>(-0x1.62e4p-1, -0x1.62e42fefa38p-1), x);
  return {rounded, multiply_add(n, by_precision<T>(-0x1.7f7d1cp-20, -0x1.ef35793c7673p-45), rough)};
}

// Returns 2^n e^r, where `rounded` is n plus kRounder. n is added to the exponent field as an
// integer, because Intel's multiplier takes 150 cycles for a subnormal result.
template <class T>
TORCHOPS_HOST T scaled_exp(T rounded, T r) {
  using U = Unsigned<sizeof(T)>;
  using Signed = Conditional<sizeof(T) == 4, i32, i64>;
  constexpr Format f = format<T>();
  const T p = multiply_add(multiply_add(exp_polynomial(r), r, T(1)), r, T(1));
  const U normal = bit_cast<U>(p) + (bit_cast<U>(rounded) << f.mantissa);
  // For a subnormal result, scale by 2^64 and add `anchor`, so that the adder rounds to a multiple
  // of the least subnormal. As signed integers, `subnormal` exceeds `normal` only where the result
  // is subnormal.
  constexpr T anchor = T(power_of_two(f.min_exponent() + 64));
  const U subnormal =
      bit_cast<U>(bit_cast<T>(normal + (U(64) << f.mantissa)) + anchor) - bit_cast<U>(anchor);
  constexpr Signed inf = Signed(2 * f.bias + 1) << f.mantissa;
  return bit_cast<T>(min_of(max_of(Signed(normal), Signed(subnormal)), inf));
}

template <class T>
TORCHOPS_HOST T c_exp(T x) {
  const auto [rounded, r] =
      range_reduce(bounded(x, by_precision<T>(-104, -746), by_precision<T>(89, 710)));
  return or_nan(x != x, scaled_exp(rounded, r));
}

template <class T>
TORCHOPS_HOST T c_exp2(T x) {
  const T within = bounded(x, by_precision<T>(-151, -1076), by_precision<T>(128, 1024));
  const T rounded = within + kRounder<T>;
  return or_nan(x != x,
                scaled_exp(rounded, (within - (rounded - kRounder<T>)) * T(0x1.62e42fefa39efp-1)));
}

// Returns e^x - 1, for x from -40 up to where that overflows.
template <class T>
TORCHOPS_HOST T unchecked_expm1(T x) {
  const auto [rounded, r] = range_reduce(x);
  using U = Unsigned<sizeof(T)>;
  // `half` is 2^(n - 1). The result is computed halved, so that 2^n itself cannot overflow.
  const T half = bit_cast<T>(bit_cast<U>(T(0.5)) + (bit_cast<U>(rounded) << format<T>().mantissa));
  const T y = multiply_add(half, multiply_add(exp_polynomial(r) * r, r, r), half - T(0.5));
  return y + y;
}

template <class T>
TORCHOPS_HOST T c_expm1(T x) {
  const T y = unchecked_expm1(bounded(x, T(-40), by_precision<T>(89, 710)));
  return is_tiny(x) | (x != x) ? x : y;
}

// Returns the lesser of |x| and `limit`; NaN gives `limit`.
template <class T>
TORCHOPS_HOST T clamped_abs(T x, T limit) {
  using Signed = Conditional<sizeof(T) == 4, i32, i64>;
  return bit_cast<T>(min_of(bit_cast<Signed>(magnitude(x)), bit_cast<Signed>(limit)));
}

// This uses tanh(x) = expm1(2x) / (expm1(2x) + 2).
template <class T>
TORCHOPS_HOST T c_tanh(T x) {
  const T abs_value = clamped_abs(x, T(20)), grown = unchecked_expm1(abs_value + abs_value);
  const T y = copy_sign(grown / (grown + 2), x);
  return is_tiny(x) | (x != x) ? x : y;
}

// This uses erf(x) = -expm1(-x p(x)) for x >= 0, where the polynomial p approximates
// -ln(erfc(x)) / x.
TORCHOPS_HOST f32 c_erf(f32 x) {
  const f32 abs_value = clamped_abs(x, 4.0f);
  const f32 rate =
      polynomial(abs_value, 0x1.20dd76p+0, 0x1.45f26cp-1, 0x1.a53046p-4, -0x1.3d8554p-6,
                 0x1.443daap-12, 0x1.3077e8p-10, -0x1.68336ap-12, 0x1.2416d4p-15);
  return or_nan(x != x, copy_sign(unchecked_expm1(-abs_value * rate), x));
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
