// The exact fmod of generated CPU kernels, and its quick form, which cpu_math.h explains.
#pragma once

#include "c_library.h"
#include "cpu_log.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// x less the nearest multiple of n. It is exact while the quotient is below kMaxQuotient: without
// a fused multiply-add, its product with a float32's 24 bits must fit in a float64.
constexpr f64 kMaxQuotient = Isa::has_fma ? 0x1p50 : 0x1p28;

TORCHOPS_HOST f64 residue(f64 x, f64 n, f64 inverse) {
  return multiply_add(kRounder<f64> - multiply_add(x, inverse, kRounder<f64>), n, x);
}

// fmod(a, b), from a residue of |a| by |b|. As bits, a negative number is the larger.
template <class T>
TORCHOPS_HOST T as_fmod(T near, T a, T b) {
  using U = Unsigned<sizeof(T)>;
  const T abs_value = magnitude(b),
          rest = bit_cast<T>(min_of(bit_cast<U>(near), bit_cast<U>(near + abs_value)));
  const bool has_none = (a - a != 0) | !(abs_value > 0);
  return or_nan(has_none, magnitude(a) < abs_value ? a : copy_sign(rest, a));
}

TORCHOPS_HOST f64 c_fmod(f64 a, f64 b) { return as_fmod(libc::fmod(magnitude(a), b), a, b); }

// With |a| = m 2^(e + d) and |b| = n 2^e for whole m and n, it is 2^e times m 2^d mod n. The power
// is found by squaring.
TORCHOPS_HOST f32 c_fmod(f32 a, f32 b) {
  constexpr int squarings = Isa::has_fma ? 2 : 3;
  // m and n are from 2^25 up, whose exponent field ends in three zeros: d's low bits go there.
  constexpr u64 one = 1023ull << 52, least = one + (25ull << 52), fraction = (1ull << 52) - 1;
  const u64 bottom = bit_cast<u64>(f64(magnitude(b))), e = bottom - ((bottom & fraction) | least);
  const u64 top = bit_cast<u64>(f64(a)) - e;
  const f64 n = bit_cast<f64>(bottom - e), inverse = 1 / n;
  // d is up to 276 where the result uses it. Elsewhere this mask keeps the power normal.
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
