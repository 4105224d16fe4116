// exp and exp2 for generated CPU kernels, within 1 ulp. They are in every softmax and gate, where a
// call into a library would spill the kernel's registers.
#pragma once

#include "functions.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// The first for float32, and the second for float64.
template <class T>
constexpr T either(f64 narrow, f64 wide) {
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
  else if constexpr (same<T, f32>) return __builtin_fmaf(a, b, c);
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
  if constexpr (same<T, f64>) {
    return lesser(greater(x, low), high);
  } else {
    const i32 above_low = lesser(bit_cast<u32>(x), bit_cast<u32>(low));
    return bit_cast<f32>(lesser(above_low, bit_cast<i32>(high)));
  }
}

// Added to a small number, this leaves the nearest integer in the low bits of the sum.
template <class T>
constexpr T kRounder = either<T>(0x1.8p23, 0x1.8p52);

// 2^n e^r, where `rounded` is n plus kRounder and |r| <= ln(2) / 2. The exponent is added as an
// integer, because Intel's multiplier takes 150 cycles for a subnormal result.
template <class T>
TORCHOPS_HOST T scaled_exp(T rounded, T r) {
  using U = Unsigned<sizeof(T)>;
  using Signed = Choose<sizeof(T) == 4, i32, i64>;
  constexpr Format f = format<T>();
  T p;  // fitted for the least error
  if constexpr (same<T, f32>) {
    p = polynomial(r, 1, 1, 0x1.fffffcp-2, 0x1.555492p-3, 0x1.5558f2p-5, 0x1.123a0ap-7,
                   0x1.6a23f2p-10);
  } else {
    p = polynomial(r, 1, 1, 0x1.0000000000001p-1, 0x1.5555555555556p-3, 0x1.5555555553d63p-5,
                   0x1.11111111109b3p-7, 0x1.6c16c1788bd90p-10, 0x1.a01a01a7c41d5p-13,
                   0x1.a019b90d2ae7ap-16, 0x1.71de0dae63bb3p-19, 0x1.289185613a3d6p-22,
                   0x1.af38a9b0ec855p-26);
  }
  const U normal = bit_cast<U>(p) + (bit_cast<U>(rounded) << f.mantissa);
  // Made 2^64 times as large, it is rounded by the adder to a count of the least subnormal. That is
  // the larger of the two just where the result is subnormal.
  constexpr T anchor = T(power_of_two(f.min_exponent() + 64));
  const U subnormal =
      bit_cast<U>(bit_cast<T>(normal + (U(64) << f.mantissa)) + anchor) - bit_cast<U>(anchor);
  constexpr Signed inf = Signed(2 * f.bias + 1) << f.mantissa;
  return bit_cast<T>(lesser(greater(Signed(normal), Signed(subnormal)), inf));
}

template <class T>
TORCHOPS_HOST T c_exp(T x) {
  const T within = bounded(x, either<T>(-104, -746), either<T>(89, 710));
  const T rounded = multiply_add(within, T(0x1.71547652b82fep0), kRounder<T>);
  const T n = rounded - kRounder<T>;
  // ln(2) in two parts, of which the first has an exact product.
  const T rough = multiply_add(n, either<T>(-0x1.62e4p-1, -0x1.62e42fefa38p-1), within);
  const T r = multiply_add(n, either<T>(-0x1.7f7d1cp-20, -0x1.ef35793c7673p-45), rough);
  return or_nan(x != x, scaled_exp(rounded, r));
}

template <class T>
TORCHOPS_HOST T c_exp2(T x) {
  const T within = bounded(x, either<T>(-151, -1076), either<T>(128, 1024));
  const T rounded = within + kRounder<T>;
  return or_nan(x != x,
                scaled_exp(rounded, (within - (rounded - kRounder<T>)) * T(0x1.62e42fefa39efp-1)));
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
