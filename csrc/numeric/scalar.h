// The conversion rules between dtypes, for one value. They have no branches, so that CPU loops
// vectorise.
#pragma once

#include "dtype.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

TORCHOPS_INLINE f32 magnitude(f32 x) {
#if TORCHOPS_ARCH
  return fabsf(x);
#else
  return __builtin_fabsf(x);
#endif
}

TORCHOPS_INLINE f64 magnitude(f64 x) {
#if TORCHOPS_ARCH
  return fabs(x);
#else
  return __builtin_fabs(x);
#endif
}

template <class T>
TORCHOPS_INLINE T copy_sign(T a, T b) {
  using U = Unsigned<sizeof(T)>;
  U bits = bit_cast<U>(a);
#if TORCHOPS_ARCH
  // This lop3 takes the sign bit from `b` and the rest from `a`. Given the C++ below, the compiler
  // may narrow the first mask and need two instructions.
  if constexpr (is_same<T, f32>) {
    asm("lop3.b32 %0, %0, %1, 0x80000000, 0xd8;" : "+r"(bits) : "r"(bit_cast<u32>(b)));
    return bit_cast<T>(bits);
  } else
#endif
  {
    constexpr U sign = U(1) << (8 * sizeof(T) - 1);
    return bit_cast<T>((bits & ~sign) | (bit_cast<U>(b) & sign));
  }
}

template <class T>
TORCHOPS_INLINE T round_to_even(T x) {
#if TORCHOPS_ARCH
  return rint(x);
#else
  if constexpr (is_same<T, f32>) return __builtin_rintf(x);
  else return __builtin_rint(x);
#endif
}

// Returns the exact float32 value of a 16- or 8-bit float.
template <class T>
TORCHOPS_INLINE f32 widen(T x) {
  if constexpr (is_same<T, bf16>) {
    return bit_cast<f32>(u32(x.bits) << 16);
#if TORCHOPS_ARCH
  } else if constexpr (is_same<T, f16>) {
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
    return result;
  } else if constexpr (is_same<T, e5m2>) {
    return widen(f16{u16(x.bits << 8)});
#endif
  } else {
    constexpr Format f = format<T>();
    constexpr u32 sign_bit = 1u << (8 * f.size - 1);
    const u32 bits = x.bits, code = bits & (sign_bit - 1);
    const u32 aligned = code << (23 - f.mantissa);
#if TORCHOPS_ARCH
    constexpr f32 rebias = f32(power_of_two(127 - f.bias));
    u32 result = bit_cast<u32>(bit_cast<f32>(aligned) * rebias);
#else
    // The CPU avoids arithmetic on float32 subnormals, which is slow on many CPUs and which some
    // programs flush to zero.
    constexpr f32 quantum = f32(power_of_two(f.min_exponent() - f.mantissa));
    u32 result = i32(code) < (1 << f.mantissa) ? bit_cast<u32>(f32(i32(code)) * quantum)
                                               : aligned + (u32(127 - f.bias) << 23);
#endif
    if constexpr (f.specials == Specials::ieee) {
      result = i32(code) >= i32(sign_bit - (1u << f.mantissa)) ? aligned | 0x7f800000 : result;
    } else if constexpr (f.specials == Specials::finite) {
      result = code == sign_bit - 1 ? 0x7fc00000 : result;
    } else {
      result = bits == sign_bit ? 0x7fc00000 : result;
    }
    return bit_cast<f32>(result | (bits & sign_bit) << (32 - 8 * f.size));
  }
}

// Returns the bits of the 16- or 8-bit float nearest to `x`, with ties to even. Overflow gives inf,
// or the largest value in a format without inf.
template <class T>
TORCHOPS_INLINE u32 nearest_code(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  if constexpr (is_same<T, bf16>) {
    // Adding just under half an ulp, plus the last kept bit, rounds to nearest even.
    return (x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
    constexpr Format f = format<T>();
    constexpr u32 sign_bit = 1u << (8 * f.size - 1);
    constexpr f32 limit = f32(f.has_inf() ? power_of_two(f.max_exponent() + 1) : f.max());
    constexpr i32 min_exponent = (127 + f.min_exponent()) << 23;
    constexpr int dropped = 23 - f.mantissa;
    // `anchor` is a power of two whose ulp is the target's ulp at `x`. Adding it makes the adder
    // round, and leaves the number of those ulps in the low bits of the sum.
    const f32 bounded = min_of(magnitude(x), limit);
    const u32 exponent = max_of(bit_cast<i32>(bounded) & 0x7f800000, min_exponent);
    const u32 anchor = exponent + (dropped << 23);
    const u32 steps = bit_cast<u32>(bounded + bit_cast<f32>(anchor)) - anchor;
    const u32 code = steps + ((exponent - min_exponent) >> dropped);
    const u32 sign = bits >> (32 - 8 * f.size) & sign_bit;
    if constexpr (f.specials == Specials::unsigned_zero) {
      // The sign is kept only for a non-zero code, as the sign bit alone is NaN.
      return x != x ? sign_bit : code | (sign & (code + sign_bit - 1));
    } else {
      return x != x ? sign_bit - 1 : code | sign;
    }
  }
}

// Rounds to odd: clears the low `Bits` bits, and sets the bit above them if any was set.
template <int Bits, class T>
TORCHOPS_INLINE T round_to_odd(T x) {
  using U = Unsigned<sizeof(T)>;
  constexpr U low = (U(1) << Bits) - 1;
  return T((U(x) | ((U(x) & low) + low)) & ~low);
}

// Returns a float32 that every 16- and 8-bit float format rounds exactly as it would round `x`.
// Rounding to odd avoids the double rounding error of going through the nearest float32.
template <class T>
TORCHOPS_INLINE f32 before_narrowing(T x) {
  if constexpr (is_narrow_float<T>) {
    return widen(x);
  } else if constexpr (is_same<T, b8>) {
    return x.bits ? 1.0f : 0.0f;
  } else if constexpr (is_same<T, f32> || sizeof(T) <= 2) {
    return f32(x);
  } else if constexpr (is_same<T, f64>) {
    // This keeps 13 mantissa bits: two more than float16 needs, and few enough to stay exact among
    // the float32 subnormals that bfloat16 can tell from zero.
    return f32(bit_cast<f64>(round_to_odd<52 - 13>(bit_cast<u64>(x))));
  } else {
    using Exact = Conditional<sizeof(T) == 4, f32, f64>;
    using U = Unsigned<sizeof(T)>;
    constexpr int digits = format<Exact>().mantissa + 1;
    constexpr U exact_below = U(1) << digits;
    const bool exact = T(-1) < T(1) ? U(x) + exact_below < 2 * exact_below : U(x) < exact_below;
    return before_narrowing(Exact(exact ? x : round_to_odd<8 * sizeof(T) - digits>(x)));
  }
}

// Converts a float to an integer, truncating toward zero and saturating; NaN gives 0.
template <class To, class From>
TORCHOPS_INLINE To to_integer(From x) {
  constexpr Format t = format<To>();
  constexpr To lowest = To(t.lowest()), highest = To(t.highest());
#if TORCHOPS_ARCH
  // The GPU's conversion instructions saturate, but only those from float32 to 32 bits map NaN to
  // 0.
  if constexpr (is_same<From, f32> && sizeof(To) < 4) {
    return To(min_of<i32>(max_of<i32>(__float2int_rz(x), lowest), highest));
  } else if constexpr (is_same<From, f32> && sizeof(To) == 4) {
    return is_same<To, i32> ? To(__float2int_rz(x)) : To(__float2uint_rz(x));
  } else
#endif
  {
    const From number = max_of(x == x ? x : From(0), From(lowest));
    if constexpr (t.value_bits() <= format<From>().mantissa) {
      return To(Conditional<is_same<To, u32>, u32, i32>(min_of(number, From(highest))));
    } else {
      // From cannot hold `highest`, so clamp to `inside`, the last float below `limit`.
      constexpr From limit = From(power_of_two(t.value_bits()));
      constexpr From inside = From(limit * (1 - power_of_two(-format<From>().mantissa - 1)));
      const To truncated = To(min_of(number, inside));
      return x >= limit ? highest : truncated;
    }
  }
}

// Converts one value by the rule for overflow="default".
template <class To, class From>
TORCHOPS_INLINE To convert(From x) {
  if constexpr (is_same<From, b8> && !is_narrow_float<To>) {
    return convert<To>(u8(x.bits != 0));
  } else if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_narrow_float<To>) {
    return To{Unsigned<sizeof(To)>(nearest_code<To>(before_narrowing(x)))};
  } else if constexpr (is_narrow_float<From>) {
    return convert<To>(widen(x));
  } else if constexpr (is_same<To, b8>) {
    return b8{u8(x != 0)};
  } else if constexpr (is_float<From> && !is_float<To>) {
    return to_integer<To>(x);
  } else {
    return To(x);
  }
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
