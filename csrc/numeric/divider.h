// Divides by a number that is fixed at launch, with a multiplication and a shift.
#pragma once

#include "base.h"

namespace torchops::detail {

struct Division {
  u32 quotient, remainder;
};

// The division is exact for dividends below 2^31 and divisors from 1 to 2^31 (Granlund and
// Montgomery, 1994).
struct Divider {
  u32 divisor, multiplier, shift;

  TORCHOPS_INLINE static Divider by(u64 divisor) {
    u32 shift = 0;
    while ((1ull << shift) < divisor) ++shift;
    return {u32(divisor), u32((((1ull << shift) - divisor) << 32) / divisor + 1), shift};
  }

  TORCHOPS_INLINE Division divide(u32 n) const {
    const u32 quotient = (u32(u64(n) * multiplier >> 32) + n) >> shift;
    return {quotient, n - quotient * divisor};
  }
};

}  // namespace torchops::detail
