// float32 functions for generated CPU kernels that work in float64, without a call or a branch.
#pragma once

#include "cpu_exp.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

constexpr u64 kFractionBits = (1ull << 52) - 1;

// ln(x) to 34 bits, for a positive normal x: of 2^e m, with m between sqrt(1/2) and sqrt(2).
TORCHOPS_HOST f64 rough_log(f64 x) {
  const u64 low = bit_cast<u64>(0x1.6a09e667f3bcdp-1);
  const u64 moved = bit_cast<u64>(x) + (bit_cast<u64>(1.0) - low);
  const f64 e = bit_cast<f64>(moved >> 52 | bit_cast<u64>(0x1p52)) - (0x1p52 + 1023);
  const f64 m = bit_cast<f64>((moved & kFractionBits) + low), s = (m - 1) / (m + 1);
  const f64 log_of_m = s * polynomial(s * s, 2, 2 / 3., 2 / 5., 2 / 7., 2 / 9., 2 / 11.);
  return multiply_add(e, 0x1.62e42fefa39efp-1, log_of_m);
}

// e^x to 31 bits, where that is a normal number.
TORCHOPS_HOST f64 rough_exp(f64 x) {
  const auto [rounded, r] = reduced(x);
  const f64 p =
      polynomial(r, 1, 1, 1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720., 1 / 5040., 1 / 40320.);
  return bit_cast<f64>(bit_cast<u64>(p) + (bit_cast<u64>(rounded) << 52));
}

// Exact. With |a| = m 2^(e + d) and |b| = n 2^e for whole m and n of 24 bits, it is 2^e times
// m 2^d mod n. The power is found by squaring. A quotient stays below 2^50 with a fused
// multiply-add, and without one below 2^29, so that its product with n is exact.
TORCHOPS_HOST f32 c_fmod(f32 a, f32 b) {
  const u64 top = bit_cast<u64>(f64(magnitude(a))), bottom = bit_cast<u64>(f64(magnitude(b)));
  const f64 m = bit_cast<f64>((top & kFractionBits) | bit_cast<u64>(0x1p23));
  const f64 n = bit_cast<f64>((bottom & kFractionBits) | bit_cast<u64>(0x1p23)), inverse = 1 / n;
  const auto residue = [&](f64 x) __attribute__((always_inline)) {
    return multiply_add(kRounder<f64> - multiply_add(x, inverse, kRounder<f64>), n, x);
  };
  const auto two_to = [](u64 k) __attribute__((always_inline)) {
    return bit_cast<f64>((k + 1023) << 52);
  };
  const u64 d = ((top >> 52) - (bottom >> 52)) & 511;  // up to 276 where the result uses it
  constexpr int squarings = Isa::has_fma ? 2 : 3;
  f64 power = residue(two_to(d >> squarings));
  power = residue(power * power);
  power = residue(power * power);
  f64 factor = m * two_to(d % (1 << squarings));
  if constexpr (!Isa::has_fma) power = residue(power * power), factor = residue(factor);
  const f64 near = residue(power * factor), rest = near + unless(near >= 0, n);
  const f32 y = copy_sign(f32(rest * two_to((bottom >> 52) - 1023 - 23)), a);
  const bool has_none = (a - a != 0) | !(magnitude(b) > 0);
  return or_nan(has_none, magnitude(a) < magnitude(b) ? a : y);
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
