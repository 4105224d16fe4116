// The exact fmod of generated CPU kernels, and fast_fmod. cpu_math.h explains the fast forms.
#pragma once

#include "c_library.h"
#include "cpu_log.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// `residue` is exact while the quotient is below this. Without a fused multiply-add, the quotient's
// product with a float32's 24 bits must fit in a float64.
constexpr f64 kMaxQuotient = Isa::has_fma ? 0x1p50 : 0x1p28;

// Returns x minus the nearest multiple of n, which may be negative. `inverse` is 1 / n.
TORCHOPS_HOST f64 residue(f64 x, f64 n, f64 inverse) {
  return multiply_add(kRounder<f64> - multiply_add(x, inverse, kRounder<f64>), n, x);
}

// Returns fmod(a, b) with its special cases, given `near`, a residue of |a| modulo |b|. A negative
// float is larger as an unsigned integer, so the minimum adds |b| only to a negative residue.
template <class T>
TORCHOPS_HOST T as_fmod(T near, T a, T b) {
  using U = Unsigned<sizeof(T)>;
  const T abs_value = magnitude(b),
          rest = bit_cast<T>(min_of(bit_cast<U>(near), bit_cast<U>(near + abs_value)));
  const bool has_none = (a - a != 0) | !(abs_value > 0);
  return or_nan(has_none, magnitude(a) < abs_value ? a : copy_sign(rest, a));
}

TORCHOPS_HOST f64 c_fmod(f64 a, f64 b) { return as_fmod(libc::fmod(magnitude(a), b), a, b); }

// With |a| = m 2^(e + d) and |b| = n 2^e for integers m and n, the result is 2^e (m 2^d mod n). The
// power of two is found by modular squaring, which takes the same time for every d.
TORCHOPS_HOST f32 c_fmod(f32 a, f32 b) {
  constexpr int squarings = Isa::has_fma ? 2 : 3;
  // m and n are scaled into [2^25, 2^26), where a float64's exponent field ends in three zero bits.
  // The low bits of d go there, in `factor`; `power` starts as 2^(d >> squarings).
  constexpr u64 one = 1023ull << 52, least = one + (25ull << 52), fraction = (1ull << 52) - 1;
  const u64 bottom = bit_cast<u64>(f64(magnitude(b))), e = bottom - ((bottom & fraction) | least);
  const u64 top = bit_cast<u64>(f64(a)) - e;
  const f64 n = bit_cast<f64>(bottom - e), inverse = 1 / n;
  // d is at most 276 wherever the result is used. Elsewhere this mask keeps `power` a normal
  // number.
  constexpr u64 high = 511ull >> squarings << 52;
  f64 power = bit_cast<f64>((top >> squarings & high) + (one - (least >> squarings & high)));
  f64 factor = bit_cast<f64>(top % (1ull << (52 + squarings)) | least);
  power = residue(power, n, inverse);
  power = residue(power * power, n, inverse);
  power = residue(power * power, n, inverse);
  if constexpr (!Isa::has_fma) {
    power = residue(power * power, n, inverse);
    factor = residue(factor, n, inverse);
  }
  return as_fmod(f32(residue(power * factor, n, inverse) * bit_cast<f64>(one + e)), a, b);
}

template <class T>
TORCHOPS_HOST T fast_fmod(T a, T b, u32& needs_fallback) {
  if constexpr (is_same<T, f64> && !Isa::has_fma) return c_fmod(a, b);
  const T top = magnitude(a), bottom = magnitude(b);
  needs_fallback |= (top < kInf<T>)&(bottom > 0) & (top >= bottom * T(kMaxQuotient));
  const f64 whole = kRounder<f64> - (f64(top) / f64(bottom) + kRounder<f64>);
  return as_fmod(T(multiply_add(whole, f64(bottom), f64(top))), a, b);
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
