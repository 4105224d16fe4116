// The rule for rounding="stochastic": a counter-based generator of random bits, and the choice
// between the two representable neighbours of a value.
#pragma once

#include "scalar.h"

namespace torchops::detail {

// Each tensor of cast_many, and each use of random bits in a program, has its own stream of 2^40
// positions.
constexpr int kStreamShift = 40;
// Each item of transform_many has its own 64 streams, which is as many as a program can use.
constexpr int kItemShift = kStreamShift + 6;
constexpr i64 kMaxStochasticItems = 1ll << (64 - kItemShift);

// Spreads a seed over all 64 bits (the SplitMix64 finaliser), so that seeds 1, 2, 3 are unrelated.
TORCHOPS_INLINE u64 random_key(u64 seed) {
  u64 z = seed + 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// Hashes a position, given as two halves, to 32 uniform bits in three multiply-xorshift rounds. The
// key enters both before and after the first round, so that two keys do not give the same sequence
// in a different order.
TORCHOPS_INLINE u32 random_bits(u64 key, u32 low, u32 high) {
  u32 x = (low + u32(key)) * 0x9e3779b1u;
  x ^= x >> 16;
  u32 salt = (u32(key >> 32) + high * 0x85ebca6bu) * 0x21f0aaadu;
#if TORCHOPS_ARCH
  // Without this optimisation barrier, the compiler factors the multiply-add below into two
  // instructions.
  asm("" : "+r"(salt));
#endif
  x = x * 0x21f0aaadu + salt;
  x ^= x >> 15;
  x *= 0x735a2d97u;
  return x ^ x >> 15;
}

TORCHOPS_INLINE u32 random_bits(u64 key, u64 position) {
  return random_bits(key, u32(position), u32(position >> 32));
}

// Turns the top 23 of the random bits into a float in [1, 2).
struct ByShifting {
  TORCHOPS_INLINE f32 operator()(u32 random) const {
#if TORCHOPS_ARCH
    return bit_cast<f32>(__funnelshift_r(random, 0x7f, 9));
#else
    return bit_cast<f32>(random >> 9 | 0x3f800000);
#endif
  }
};

// Gives what ByShifting does, but only in a one-dimensional grid. There gridDim.y is a 1 that the
// compiler cannot see, so the shift stays a multiplication and relieves the GPU's busiest pipe. A
// cast of bfloat16 to float8 gains 4 to 6 percentage points of a copy's bandwidth.
struct ByMultiplying {
  TORCHOPS_INLINE f32 operator()(u32 random) const {
#if TORCHOPS_ARCH
    return bit_cast<f32>(__umulhi(random, gridDim.y << 23) + gridDim.y * 0x3f800000);
#else
    return ByShifting{}(random);
#endif
  }
};

// Describes a target float format in terms of the compute type C. `pick` returns one of the two
// values of the format next to `x`, the nearer being the likelier, which the default rule then
// converts exactly. NaN and values past ±max are left for the default rule.
template <class C, bool = is_float<C>>
struct Neighbours {
  int dropped;  // The format lacks this many of C's mantissa bits.
  C max;
  C min_normal;            // This is 0 if C's subnormals begin where the format's do.
  C step, steps_per_unit;  // The format's subnormals are `step` apart.
  bool saturates = false;  // If the conversion saturates, `pick` need not test for values past max.

  TORCHOPS_INLINE static constexpr Neighbours of(DType to) {
    const Format c = format<C>(), t = format(to);
    if (t.size >= c.size) return {0, 0, 0, 0, 0};
    if (t.bias == c.bias) return {c.mantissa - t.mantissa, C(t.max()), 0, 0, 0};
    const int step = t.min_exponent() - t.mantissa;
    return {c.mantissa - t.mantissa,
            C(t.max()),
            C(power_of_two(t.min_exponent())),
            C(power_of_two(step)),
            C(power_of_two(-step)),
            !t.has_inf()};
  }

  TORCHOPS_INLINE bool has_own_subnormals() const { return min_normal > 0; }

  template <class ToUnitFloat = ByShifting>
  TORCHOPS_INLINE C pick(C x, u32 random, ToUnitFloat above_one = {}) const {
    return has_own_subnormals() ? pick<true>(x, random, above_one) : pick<false>(x, random);
  }

  template <bool OwnSubnormals, class ToUnitFloat = ByShifting>
  TORCHOPS_INLINE C pick(C x, u32 random, [[maybe_unused]] ToUnitFloat above_one = {}) const {
    using U = Unsigned<sizeof(C)>;
    constexpr int top = 8 * sizeof(C) - 1;
    const U bits = bit_cast<U>(x);
    const C abs_value = magnitude(x);
    // For a normal value, add random bits below the format's last bit, and truncate.
    const U fraction = U(random) << (top - 31) >> 1 >> (top - dropped);
    U picked = (bits + fraction) & ~U(0) << dropped;
#if TORCHOPS_ARCH
    if constexpr (OwnSubnormals && is_same<C, f32>) {
      // This makes the same choice as the code for the CPU below: it subtracts a uniform fraction
      // of a step, and rounds up to a multiple of the step.
      const f32 below = __fadd_ru(abs_value, fmaf(above_one(random), -step, (1 - 0x1p-24f) * step));
      const f32 anchor = 0x1.8p23f * step, rounded = __fadd_ru(below, anchor) - anchor;
      picked = abs_value >= min_normal ? picked : bit_cast<U>(rounded) | (bits & U(1) << top);
      return saturates || abs_value <= max ? bit_cast<C>(picked) : x;
    } else
#endif
        if constexpr (OwnSubnormals) {
      // A subnormal of the format rounds up with the probability of its fraction of a step. This
      // uses integers and masks, or g++ would branch and leave the CPU's loops scalar.
      using Signed = Conditional<sizeof(C) == 4, i32, i64>;
      const Signed small = min_of(bit_cast<Signed>(abs_value), bit_cast<Signed>(min_normal));
      const C steps = bit_cast<C>(small) * steps_per_unit;
      const C uniform = C(i32(random >> 8 | 1)) * C(1.0 / (1 << 24));
      // Without the mask, g++ 12 turns the conversion and its inverse into a call of trunc.
      const i32 down = i32(steps) & 0x7fffffff;
      const C rounded = C(down + (uniform < steps - C(down))) * step;
      const U if_small = bit_cast<U>(rounded) | (bits & U(1) << top);
      picked ^= (picked ^ if_small) & -U(abs_value < min_normal);
    }
    return abs_value <= max ? bit_cast<C>(picked) : x;
  }
};

// This specialisation rounds an integer to a float format that has `digits` significant bits.
template <class C>
struct Neighbours<C, false> {
  int digits;
  u64 max;

  TORCHOPS_INLINE static constexpr Neighbours of(DType to) {
    const Format t = format(to);
    return {t.mantissa + 1, t.max_exponent() < 64 ? u64(t.max()) : ~0ull};
  }

  TORCHOPS_INLINE C pick(C x, u32 random) const {
    const bool negative = is_same<C, i64> && i64(x) < 0;
    const u64 abs_value = negative ? 0 - u64(x) : u64(x);
    if (abs_value >> digits == 0 || abs_value > max) return x;
#if TORCHOPS_ARCH
    const int dropped = 64 - __clzll(abs_value) - digits;
#else
    const int dropped = 64 - __builtin_clzll(abs_value) - digits;
#endif
    const u64 picked = (abs_value + (u64(random) << 32 >> (64 - dropped))) & ~0ull << dropped;
    if (negative) return C(0 - picked);
    // If rounding up leaves C's range, C's highest value converts to the same power of two.
    constexpr u64 highest = format<C>().highest();
    return C(picked == 0 || picked > highest ? highest : picked);
  }
};

}  // namespace torchops::detail
