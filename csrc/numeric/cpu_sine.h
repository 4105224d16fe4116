// sin and cos for generated CPU kernels, with their fast forms, which cpu_math.h explains.
#pragma once

#include "c_library.h"
#include "cpu_log.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Returns sin(x + quarters pi / 2), within 2 ulp for |x| up to 2^18. It needs a fused multiply-add.
TORCHOPS_HOST f32 sine_in_quadrant(f32 x, int quarters) {
  // Cody-Waite reduction, with pi / 2 in three parts, gives x = n pi / 2 + r.
  const f32 rounded = multiply_add(x, 0x1.45f306p-1f, kRounder<f32>), n = rounded - kRounder<f32>;
  f32 r = multiply_add(n, -0x1.921fb6p0f, x);
  r = multiply_add(n, 0x1.777a5cp-25f, r);
  r = multiply_add(n, 0x1.ee59dap-50f, r);
  const f32 z = r * r;
  const f32 sine =
      multiply_add(polynomial(z, -0x1.555544p-3, 0x1.11069ep-7, -0x1.990e1p-13), z * r, r);
  const f32 cosine = polynomial(z, 1, -0.5, 0x1.555548p-5, -0x1.6c0b88p-10, 0x1.99ba66p-16);
  // Bit 0 of the quadrant chooses the cosine, and bit 1 flips the sign.
  const u32 quadrant = bit_cast<u32>(rounded) + quarters;
  return bit_cast<f32>(bit_cast<u32>(quadrant & 1 ? cosine : sine) ^ (quadrant & 2) << 30);
}

template <class T>
constexpr bool kHasPolynomialSine = is_same<T, f32> && Isa::has_fma;

// Returns whether x needs the C library. Its vector variant takes one value at a time past 10^4 (in
// float64, 2^23), where the range reduction needs hundreds of bits of pi.
template <class T>
TORCHOPS_HOST bool is_for_library(T x) {
  return (kHasPolynomialSine<T> ? magnitude(x) > 0x1p18f : !is_tiny(x)) & (magnitude(x) < kInf<T>);
}

// Returns the sine or cosine of an x that is not for the library. Without the polynomial, that
// leaves only tiny values, inf and NaN.
template <bool IsCosine, class T>
TORCHOPS_HOST T polynomial_sine(T x) {
  T y = or_nan(!is_tiny(x), T(1));
  if constexpr (kHasPolynomialSine<T>) y = sine_in_quadrant(zero_if(is_tiny(x), x), IsCosine);
  return !IsCosine && is_tiny(x) ? x : y;
}

template <bool IsCosine, class T>
TORCHOPS_HOST T full_range_sine(T x) {
  const T given = is_for_library(x) ? x : T(0.5), own = polynomial_sine<IsCosine>(x);
  const T y = IsCosine ? libc::cos(given) : libc::sin(given);
  // glibc's vector cos can exceed 1 by an ulp, for which acos would give NaN.
  return is_for_library(x) ? bounded(y, T(-1), T(1)) : own;
}

template <bool IsCosine>
TORCHOPS_HOST f32 fast_sine(f32 x, u32& needs_fallback) {
  if constexpr (!kHasPolynomialSine<f32>) return full_range_sine<IsCosine>(x);
  needs_fallback |= is_for_library(x);
  return polynomial_sine<IsCosine>(x);
}

template <class T>
TORCHOPS_HOST T c_sin(T x) {
  return full_range_sine<false>(x);
}

template <class T>
TORCHOPS_HOST T c_cos(T x) {
  return full_range_sine<true>(x);
}

TORCHOPS_HOST f32 fast_sin(f32 x, u32& needs_fallback) {
  return fast_sine<false>(x, needs_fallback);
}
TORCHOPS_HOST f32 fast_cos(f32 x, u32& needs_fallback) {
  return fast_sine<true>(x, needs_fallback);
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
