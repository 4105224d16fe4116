// exp and its kin for generated CPU kernels. They are in every softmax and activation, where a call
// into a library would spill the kernel's registers. exp is within 1 ulp, and the others within 4.
#pragma once

#include "functions.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// The first for float32, and the second for float64.
template <class T>
constexpr T by_precision(f64 narrow, f64 wide) {
  return T(sizeof(T) == 4 ? narrow : wide);
}

// `value`, or else NaN: one instruction, where a choice takes up to three.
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

template <class T, class... Higher>
TORCHOPS_HOST T polynomial(T x, f64 constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return T(constant);
  else return multiply_add(polynomial(x, higher...), x, T(constant));
}

// Between a negative and a positive bound, which NaN also becomes one of.
template <class T>
TORCHOPS_HOST T bounded(T x, T low, T high) {
  if constexpr (is_same<T, f64>) {
    return min_of(max_of(x, low), high);
  } else {
    const i32 above_low = min_of(bit_cast<u32>(x), bit_cast<u32>(low));
    return bit_cast<f32>(min_of(above_low, bit_cast<i32>(high)));
  }
}

// Added to a small number, this leaves the nearest integer in the low bits of the sum.
template <class T>
constexpr T kRounder = by_precision<T>(0x1.8p23, 0x1.8p52);

// Nearer to 0 than this, a function is the first term of its series.
template <class T>
TORCHOPS_HOST bool is_tiny(T x) {
  return magnitude(x) < by_precision<T>(0x1p-26, 0x1p-55);
}

// (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, fitted for the least error.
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

// x as n ln(2) + r, where `rounded` is n plus kRounder.
template <class T>
struct Reduced {
  T rounded, r;
};

template <class T>
TORCHOPS_HOST Reduced<T> reduced(T x) {
  const T rounded = multiply_add(x, T(0x1.71547652b82fep0), kRounder<T>);
  const T n = rounded - kRounder<T>;
  // ln(2) in two parts, of which the first has an exact product.
  const T rough = multiply_add(n, by_precision<T>(-0x1.62e4p-1, -0x1.62e42fefa38p-1), x);
  return {rounded, multiply_add(n, by_precision<T>(-0x1.7f7d1cp-20, -0x1.ef35793c7673p-45), rough)};
}

// 2^n e^r. The exponent is added as an integer, because Intel's multiplier takes 150 cycles for a
// subnormal result.
template <class T>
TORCHOPS_HOST T scaled_exp(T rounded, T r) {
  using U = Unsigned<sizeof(T)>;
  using Signed = Conditional<sizeof(T) == 4, i32, i64>;
  constexpr Format f = format<T>();
  const T p = multiply_add(multiply_add(exp_polynomial(r), r, T(1)), r, T(1));
  const U normal = bit_cast<U>(p) + (bit_cast<U>(rounded) << f.mantissa);
  // Made 2^64 times as large, it is rounded by the adder to a count of the least subnormal. That is
  // the larger of the two just where the result is subnormal.
  constexpr T anchor = T(power_of_two(f.min_exponent() + 64));
  const U subnormal =
      bit_cast<U>(bit_cast<T>(normal + (U(64) << f.mantissa)) + anchor) - bit_cast<U>(anchor);
  constexpr Signed inf = Signed(2 * f.bias + 1) << f.mantissa;
  return bit_cast<T>(min_of(max_of(Signed(normal), Signed(subnormal)), inf));
}

template <class T>
TORCHOPS_HOST T c_exp(T x) {
  const auto [rounded, r] =
      reduced(bounded(x, by_precision<T>(-104, -746), by_precision<T>(89, 710)));
  return or_nan(x != x, scaled_exp(rounded, r));
}

template <class T>
TORCHOPS_HOST T c_exp2(T x) {
  const T within = bounded(x, by_precision<T>(-151, -1076), by_precision<T>(128, 1024));
  const T rounded = within + kRounder<T>;
  return or_nan(x != x,
                scaled_exp(rounded, (within - (rounded - kRounder<T>)) * T(0x1.62e42fefa39efp-1)));
}

// e^x - 1, for x from -40 to where that overflows.
template <class T>
TORCHOPS_HOST T unchecked_expm1(T x) {
  const auto [rounded, r] = reduced(x);
  using U = Unsigned<sizeof(T)>;
  const T half = bit_cast<T>(bit_cast<U>(T(0.5)) + (bit_cast<U>(rounded) << format<T>().mantissa));
  const T y = multiply_add(half, multiply_add(exp_polynomial(r) * r, r, r), half - T(0.5));
  return y + y;
}

template <class T>
TORCHOPS_HOST T c_expm1(T x) {
  const T y = unchecked_expm1(bounded(x, T(-40), by_precision<T>(89, 710)));
  return is_tiny(x) | (x != x) ? x : y;
}

// The magnitude, but no more than `limit`, which NaN also becomes.
template <class T>
TORCHOPS_HOST T clamped_abs(T x, T limit) {
  using Signed = Conditional<sizeof(T) == 4, i32, i64>;
  return bit_cast<T>(min_of(bit_cast<Signed>(magnitude(x)), bit_cast<Signed>(limit)));
}

template <class T>
TORCHOPS_HOST T c_tanh(T x) {
  const T abs_value = clamped_abs(x, T(20)), grown = unchecked_expm1(abs_value + abs_value);
  const T y = copy_sign(grown / (grown + 2), x);
  return is_tiny(x) | (x != x) ? x : y;
}

// The polynomial is -ln(erfc(x)) / x.
TORCHOPS_HOST f32 c_erf(f32 x) {
  const f32 abs_value = clamped_abs(x, 4.0f);
  const f32 rate =
      polynomial(abs_value, 0x1.20dd76p+0, 0x1.45f26cp-1, 0x1.a53046p-4, -0x1.3d8554p-6,
                 0x1.443daap-12, 0x1.3077e8p-10, -0x1.68336ap-12, 0x1.2416d4p-15);
  return or_nan(x != x, copy_sign(unchecked_expm1(-abs_value * rate), x));
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
