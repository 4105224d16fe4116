// The rules for overflow="saturate" and overflow="raise", on a value held in its compute type C.
#pragma once

#include "scalar.h"

namespace torchops::detail {

// Clamping to these bounds and then converting by the default rule is a saturating conversion.
template <class C>
struct Bounds {
  bool active;  // This is false where the default rule gives the same results without clamping.
  C low, high;

  TORCHOPS_INLINE static constexpr Bounds of(DType to) {
    const Format c = format<C>(), t = format(to);
    if constexpr (is_float<C>) {
      if (!t.is_float() || t.size > c.size) return {false, 0, 0};
      return {true, C(-t.max()), C(t.max())};
    } else if (t.is_integer()) {
      return {true, C(max_of(c.lowest(), t.lowest())), C(min_of(c.highest(), t.highest()))};
    } else if (t.is_float() && t.max_exponent() < 62) {
      return {true, C(max_of(c.lowest(), -i64(t.max()))), C(t.max())};
    } else {
      return {false, 0, 0};
    }
  }

  // NaN passes through, since it is the second argument of both comparisons.
  TORCHOPS_INLINE C clamp(C x) const { return min_of(high, max_of(low, x)); }
};

// A Range is the values that convert to a dtype without wrapping, clamping or overflowing.
template <class C>
struct Range {
  Bounds<C> bounds;  // These inclusive bounds apply from an integer to an integer.
  f64 below, above;  // These exclusive bounds apply to any other conversion.
  bool to_integer, keeps_inf;

#ifndef __CUDACC_RTC__
  static Range of(DType to) {
    const Format t = format(to);
    if (t.is_integer()) {
      // For int64, the next float64 below the range is 2048 away.
      const f64 below = f64(t.lowest()) - (to == DType::i64 ? 2048 : 1);
      return {Bounds<C>::of(to), below, power_of_two(t.value_bits()), true, false};
    }
    f64 above = __builtin_inf();
    if (t.is_float() && t.size < 8) {
      // Overflow starts half an ulp above the largest value. That tie itself rounds down only if
      // the largest code is even.
      const f64 tie = t.max() + power_of_two(t.max_exponent() - t.mantissa - 1);
      const bool tie_rounds_down = t.specials == Specials::finite;
      above = bit_cast<f64>(bit_cast<u64>(tie) + tie_rounds_down);
    }
    return {{}, -above, above, false, t.has_inf()};
  }
#endif

  // Returns whether `x` is finite and fits.
  TORCHOPS_INLINE bool includes_finite(C x) const {
    if (!is_float<C> && to_integer) return (x >= bounds.low) & (x <= bounds.high);
    return (f64(x) > below) & (f64(x) < above);
  }

  // Returns whether overflow="raise" refuses `x`. NaN fits any target but an integer.
  TORCHOPS_INLINE bool excludes(C x) const {
    if (x != x) return to_integer;
    return is_finite(f64(x)) ? !includes_finite(x) : !keeps_inf;
  }

  TORCHOPS_INLINE static bool is_finite(f64 x) { return x - x == 0; }
};

}  // namespace torchops::detail
