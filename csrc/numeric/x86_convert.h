// The conversion rules of scalar.h for AVX2 and AVX-512. Each function that takes a pointer loads L
// values and returns one register of results, going through as many registers of a wider type as
// that takes.
#pragma once

#include "pack.h"
#include "x86_lanes.h"

// Begins an inlined lambda that returns the register of values from index `e` on.
#define TORCHOPS_FROM(e) [&](int e) __attribute__((always_inline))

namespace torchops::detail {
inline namespace TORCHOPS_ISA {
namespace x86 {

template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> make(const From* x);

template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> integers_from_integers(const From* x) {
  if constexpr (sizeof(To) == sizeof(From)) {
    return Lanes<To, L>(load<L>(x));
  } else if constexpr (sizeof(To) > sizeof(From)) {
    return extended<To, L>(x);
  } else if constexpr (sizeof(To) == 4) {
    return shortened<To, From, L>(
        TORCHOPS_FROM(e) { return load<kLanesInRegister<From, L>>(x + e); });
  } else {
    using Wide = Unsigned<min_of<int>(sizeof(From), 4)>;
    using Bits = Unsigned<sizeof(To)>;
    // The pack instructions saturate, so masking first makes the conversion wrap.
    return Lanes<To, L>(shortened<Bits, Wide, L>(
        TORCHOPS_FROM(e) { return make<Wide, kLanesInRegister<Wide, L>>(x + e) & Bits(-1); }));
  }
}

// Converts to float32 or float64.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> floats(const From* x) {
  Lanes<To, L> y;
  if constexpr (is_same<To, f32> && sizeof(From) == 8) {
    y = joined<f32, From, L>(TORCHOPS_FROM(e) {
      Lanes<f32, kLanesInRegister<From, L>> half;
      const auto wide = load<kLanesInRegister<From, L>>(x + e);
      if constexpr (is_same<From, f64>) TORCHOPS_X86("vcvtpd2ps", half, wide);
      else if constexpr (is_same<From, i64>) TORCHOPS_X86("vcvtqq2ps", half, wide);
      else TORCHOPS_X86("vcvtuqq2ps", half, wide);
      return half;
    });
  } else if constexpr (is_same<To, f64> && is_float<From>) {
    const auto narrow = make<f32, L>(x);
    TORCHOPS_X86("vcvtps2pd", y, narrow);
  } else if constexpr (is_same<From, f16>) {
    TORCHOPS_X86_AT("vcvtph2ps", y, x, L);
  } else if constexpr (is_same<From, bf16>) {
    y = Lanes<f32, L>(extended<u32, L>(x) << 16);
  } else if constexpr (sizeof(From) == sizeof(To)) {
    y = __builtin_convertvector(load<L>(x), Lanes<To, L>);
  } else if constexpr (is_same<To, f32>) {
    y = __builtin_convertvector(extended<i32, L>(x), Lanes<f32, L>);
  } else if constexpr (Isa::converts_all_integers) {
    y = __builtin_convertvector(extended<i64, L>(x), Lanes<f64, L>);
  } else if constexpr (is_same<From, u32>) {
    // ORing an integer n into the mantissa of the float64 2^52 gives the float64 2^52 + n.
    y = Lanes<f64, L>(extended<u64, L>(x) | 0x4330000000000000) - 0x1p52;
  } else {
    const auto words = make<i32, L>(x);
    TORCHOPS_X86("vcvtdq2pd", y, words);
  }
  return y;
}

// This is the vector form of the function in scalar.h, except that integers are rounded to nearest.
// So an integer that float32 does not hold exactly must be beyond the target's range.
template <int L, class From>
TORCHOPS_HOST Lanes<f32, L> before_narrowing(const From* x) {
  if constexpr (is_same<From, f64>) {
    return joined<f32, f64, L>(TORCHOPS_FROM(e) {
      constexpr u64 low = (1ull << (52 - 13)) - 1;
      const auto bits = Lanes<u64, kLanesInRegister<f64, L>>(load<kLanesInRegister<f64, L>>(x + e));
      const auto rounded_to_odd = (bits | ((bits & low) + low)) & ~low;
      Lanes<f32, kLanesInRegister<f64, L>> half;
      TORCHOPS_X86("vcvtpd2ps", half, rounded_to_odd);
      return half;
    });
  } else if constexpr (sizeof(From) == 8 && !Isa::converts_all_integers) {
    return __builtin_convertvector(make<i32, L>(x), Lanes<f32, L>);
  } else {
    return make<f32, L>(x);
  }
}

// This is the vector form of `nearest_code` for float8. The signs are added after packing to bytes.
// NaN is clamped to `nan`, a finite value past the largest that rounds to the code of NaN.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> float8(const From* x) {
  constexpr int W = kLanesInRegister<f32, L>;
  using Words = Lanes<i32, W>;
  using Floats = Lanes<f32, W>;
  constexpr Format f = format<To>();
  constexpr bool has_one_zero = f.specials == Specials::unsigned_zero;
  constexpr int dropped = 23 - f.mantissa, least_exponent = (127 + f.min_exponent()) << 23;
  constexpr f32 limit = f32(f.has_inf() ? power_of_two(f.max_exponent() + 1) : f.max());
  constexpr i32 nan = ((0x7f + has_one_zero) << dropped) + least_exponent - (1 << 23);
  Words bits[L / W];
  TORCHOPS_EACH_REGISTER(e, L, W) bits[e / W] = Words(before_narrowing<W>(x + e));
  using Bytes = Lanes<i8, 4 * W>;
  const auto codes = Bytes(all_packed<u8, i32, L>(TORCHOPS_FROM(e) {
    Words abs_value = Words(vector_min(Floats{} + limit, Floats(bits[e / W] & 0x7fffffff)));
    abs_value = vector_min(abs_value, Words{} + nan);
    Words exponent = abs_value & 0x7f800000;
    exponent = exponent > least_exponent ? exponent : least_exponent;
    // The anchor's low bits hold the exponent's share of the code, so the sum's low byte is the
    // code.
    const Words anchor =
        exponent + (exponent >> dropped) + ((dropped << 23) - (least_exponent >> dropped));
    return Words(Floats(abs_value) + Floats(anchor)) & 0xff;
  }));
  Bytes signs = Bytes(all_packed<i8, i32, L>(TORCHOPS_FROM(e) { return bits[e / W]; })) & -0x80;
  // The top bit of a negated code is clear only for zero, which must not get a sign.
  if constexpr (has_one_zero) signs &= Bytes(-Lanes<u8, 4 * W>(codes));
  return first_lanes<To, L>(in_order<4>(codes | signs));
}

template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> narrow_floats(const From* x) {
  constexpr int W = kLanesInRegister<f32, L>;
  if constexpr (sizeof(To) == 1) {
    return float8<To, L>(x);
  } else if constexpr (is_same<To, f16>) {
    return joined<f16, f32, L>(TORCHOPS_FROM(e) {
      const auto wide = before_narrowing<W>(x + e);
      Lanes<f16, W> half;
      TORCHOPS_X86("vcvtps2ph $0,", half, wide);
      return half;
    });
  } else {
    return Lanes<To, L>(shortened<i16, i32, L>(TORCHOPS_FROM(e) {
      const auto wide = before_narrowing<W>(x + e);
      const auto bits = Lanes<u32, W>(wide);
      // A 1-byte source is exact in bfloat16, and needs no rounding.
      if constexpr (sizeof(From) == 1) return Lanes<i32, W>(bits) >> 16;
      const auto rounded = Lanes<i32, W>(bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      if constexpr (is_float<From>) return rounded | (wide != wide);  // All ones is a NaN.
      else return rounded;
    }));
  }
}

// Converts floats to 32- or 64-bit integers, truncating and saturating; NaN gives 0. For NaN and
// for anything out of range, a signed instruction gives the lowest integer, and an unsigned one the
// highest.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> truncated(const From* x) {
  using Real = Conditional<sizeof(From) == 8 || sizeof(To) == 8, f64, f32>;
  constexpr int W = kLanesInRegister<Real, L>;
  using Reals = Lanes<Real, W>;
  [[maybe_unused]] constexpr Real past = Real(power_of_two(format<To>().value_bits()));
  return joined<To, Real, L>(TORCHOPS_FROM(e) {
    Reals real = make<Real, W>(x + e);
    Lanes<To, W> y;
    if constexpr (To(-1) > 1) real = vector_max(real, Reals{});
    if constexpr (is_same<To, i32> && is_same<Real, f64>) {
      y = Isa::truncate<Lanes<To, W>>(real, Reals{} + (past - 1));
    } else if constexpr (To(-1) < 1) {
      if constexpr (is_same<Real, f32>) TORCHOPS_X86("vcvttps2dq", y, real);
      else TORCHOPS_X86("vcvttpd2qq", y, real);
      y = real >= past ? To(format<To>().highest()) : y;
      y = real == real ? y : 0;
    } else if constexpr (Isa::converts_all_integers) {
      if constexpr (is_same<Real, f32>) TORCHOPS_X86("vcvttps2udq", y, real);
      else if constexpr (is_same<To, u32>) TORCHOPS_X86("vcvttpd2udq", y, real);
      else TORCHOPS_X86("vcvttpd2uqq", y, real);
    } else if constexpr (is_same<Real, f32>) {
      // AVX2 converts only to int32. From 2^31 on, `low` is the sign bit alone and `high` has the
      // rest.
      Lanes<i32, W> low, high;
      const Reals rest = real - past / 2;
      TORCHOPS_X86("vcvttps2dq", low, real);
      TORCHOPS_X86("vcvttps2dq", high, rest);
      y = Lanes<u32, W>(low | (high & (low >> 31)) | (real >= past));
    } else {
      // Truncate, move into the range of int32, convert, and move back by flipping the top bit.
      real = vector_min(Reals{} + (past - 1), real);
      TORCHOPS_X86("vroundpd $11,", real, real);
      real -= past / 2;
      TORCHOPS_X86("vcvttpd2dq", y, real);
      y ^= 0x80000000;
    }
    return y;
  });
}

// Converts floats to 8- or 16-bit integers by way of int32. The pack instructions saturate, so for
// an unsigned target they turn the lowest int32, which NaN gives, into 0.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> small_integers(const From* x) {
  using Real = Conditional<sizeof(From) == 8, f64, f32>;
  constexpr int W = kLanesInRegister<i32, L>, R = kLanesInRegister<Real, W>;
  return shortened<To, i32, L>(TORCHOPS_FROM(first) {
    return joined<i32, Real, W>(TORCHOPS_FROM(e) {
      const auto real = make<Real, R>(x + first + e), high = Lanes<Real, R>{} + 65535;
      if constexpr (To(-1) < 1) return Isa::truncate<Lanes<i32, R>>(real, high);
      Lanes<i32, R> words;
      if constexpr (is_same<Real, f32>) TORCHOPS_X86("vcvttps2dq", words, vector_min(high, real));
      else TORCHOPS_X86("vcvttpd2dq", words, vector_min(high, real));
      return words;
    });
  });
}

// Loads L values and converts them to To. Neither type may be bool, and From may not be a float8.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> make(const From* x) {
  if constexpr (is_same<To, From>) return load<L>(x);
  else if constexpr (is_narrow_float<To>) return narrow_floats<To, L>(x);
  else if constexpr (is_float<To>) return floats<To, L>(x);
  else if constexpr (!is_float<From>) return integers_from_integers<To, L>(x);
  else if constexpr (sizeof(To) <= 2) return small_integers<To, L>(x);
  else return truncated<To, L>(x);
}

template <class To, class From, int N>
TORCHOPS_HOST Pack<To, N> make_all(const Pack<From, N>& x) {
  Pack<To, N> y;
  TORCHOPS_EACH_REGISTER(e, N, (kLanesInRegister<To, N>))
  store(&y[e], make<To, kLanesInRegister<To, N>>(&x[e]));
  return y;
}

// Converts float8 to float32 by way of float16. With its bits shifted into place, a float8 is a
// float16 that may be off by a power of two.
template <class From, int N>
TORCHOPS_HOST Pack<f32, N> from_float8(const Pack<From, N>& x) {
  constexpr Format f = format<From>();
  constexpr int H = kLanesInRegister<f16, N>, W = kLanesInRegister<f32, N>;
  Pack<f16, N> halves;
  TORCHOPS_EACH_REGISTER(e, N, H) {
    const auto codes = extended<i16, H>(reinterpret_cast<const i8*>(&x[e]));
    auto bits = Lanes<i16, H>(Lanes<u16, H>(codes) << (10 - f.mantissa));
    // With four exponent bits, the sign extension leaves a copy of the sign in the fifth.
    if constexpr (f.mantissa == 3) bits &= i16(0xbfff);
    // e5m2fnuz is halved here, in its bits, because its top exponent would be inf in float16.
    if constexpr (is_same<From, e5m2fnuz>) {
      const auto abs_value = bits & 0x7fff, normal = abs_value - 0x400, subnormal = abs_value >> 1;
      bits = (normal > subnormal ? normal : subnormal) | (bits ^ abs_value);
    }
    if constexpr (f.specials == Specials::finite) bits |= (codes & 0x7f) == 0x7f;
    if constexpr (f.specials == Specials::unsigned_zero) bits |= codes == -0x80;
    store(&halves[e], bits);
  }
  Pack<f32, N> y;
  TORCHOPS_EACH_REGISTER(e, N, W) {
    const auto wide = make<f32, W>(&halves[e]);
    store(&y[e], f.mantissa == 3 ? wide * f32(power_of_two(15 - f.bias)) : wide);
  }
  return y;
}

// Returns whether every integer lies in [-2^Bits, 2^Bits).
template <int Bits, class T, int N>
TORCHOPS_HOST bool all_fit(const Pack<T, N>& x) {
  using U = Unsigned<sizeof(T)>;
  constexpr int W = kLanesInRegister<T, N>;
  constexpr U offset = T(-1) < 1 ? U(1) << Bits : 0, excess = -(U(1) << Bits) - offset;
  Lanes<U, W> seen{};
  TORCHOPS_EACH_REGISTER(e, N, W) seen |= Lanes<U, W>(load<W>(&x[e])) + offset;
  using Words = Vec<u32, sizeof(seen)>;
  return !Isa::share_bits(Words(seen), Words(Lanes<U, W>{} + excess));
}

// Returns whether no value is NaN or greater in magnitude than `limit`.
template <int N>
TORCHOPS_HOST bool all_within(const Pack<f32, N>& x, f32 limit) {
  constexpr int W = kLanesInRegister<f32, N>;
  Lanes<u32, W> largest{};
  TORCHOPS_EACH_REGISTER(e, N, W) {
    const auto abs_value = Lanes<u32, W>(load<W>(&x[e])) & 0x7fffffff;
    largest = largest > abs_value ? largest : abs_value;
  }
  return !Isa::share_bits(bit_cast<u32>(limit) - largest, Lanes<u32, W>{} + 0x80000000);
}

// Converts a pack between any two dtypes. It deals with the cases that `make` does not take.
template <class To, class From, int N>
TORCHOPS_HOST Pack<To, N> convert_pack(const Pack<From, N>& x) {
  constexpr Format to = format<To>(), from = format<From>();
  if constexpr (is_same<To, b8> && is_narrow_float<From>) {
    using Bits = Unsigned<sizeof(From)>;
    constexpr Bits kept = Bits(-1) >> (from.specials != Specials::unsigned_zero);
    Pack<b8, N> y;
    TORCHOPS_STATIC_FOR(e, N) y[e].bits = (x[e].bits & kept) != 0;
    return y;
  } else if constexpr (is_same<From, b8> && to.is_integer() && (to.size == 2 || to.size == 4)) {
    Pack<To, N> y;
    TORCHOPS_EACH_REGISTER(e, N, (kLanesInRegister<To, N>)) {
      const auto bytes = extended<To, kLanesInRegister<To, N>>(&x[e]), one = bytes - bytes + 1;
      store(&y[e], bytes < one ? bytes : one);
    }
    return y;
  } else if constexpr (is_same<From, b8> && !is_same<To, b8>) {
    Pack<u8, N> ones;
    TORCHOPS_STATIC_FOR(e, N) ones[e] = min_of<u8>(x[e].bits, 1);
    return make_all<To>(ones);
  } else if constexpr (is_same<To, b8>) {
    return convert_elements<To>(x);
  } else if constexpr (from.is_float() && from.size == 1) {
    if constexpr (is_same<To, f32>) return from_float8(x);
    else return convert_pack<To>(from_float8(x));
  } else if constexpr (from.is_integer() && from.size >= 4 && is_same<To, bf16>) {
    // Integers beyond 24 bits would be rounded twice on the way through float32, so they are first
    // rounded to odd.
    if (all_fit<24>(x)) return make_all<To>(x);
    Pack<f32, N> rounded_to_odd;
    TORCHOPS_STATIC_FOR(e, N) rounded_to_odd[e] = detail::before_narrowing(x[e]);
    return make_all<To>(rounded_to_odd);
  } else if constexpr (Isa::converts_all_integers) {
    return make_all<To>(x);
  } else if constexpr (from.is_integer() && from.size == 8 && to.is_float()) {
    // AVX2 cannot convert 64-bit integers, but most values fit in 32 bits.
    return all_fit<31>(x) ? make_all<To>(make_all<i32>(x)) : convert_elements<To>(x);
  } else if constexpr (from.is_float() && to.is_integer() && to.size == 8) {
    Pack<i32, N> words = make_all<i32>(x);
    if (!all_fit<30>(words)) return convert_elements<To>(x);
    if constexpr (is_same<To, u64>) {
      TORCHOPS_STATIC_FOR(e, N) words[e] = max_of(words[e], 0);
    }
    return make_all<To>(words);
  } else {
    return make_all<To>(x);
  }
}

// Rounds stochastically to bfloat16: adds 16 random bits to each float32's bits, and keeps the high
// half. No value may be NaN or beyond bfloat16's finite range.
template <int N>
TORCHOPS_HOST Pack<bf16, N> add_and_shorten(const Pack<f32, N>& x, const Pack<u32, N>& random) {
  constexpr int H = kLanesInRegister<bf16, N>, W = kLanesInRegister<f32, N>;
  Pack<bf16, N> y;
  TORCHOPS_EACH_REGISTER(first, N, H) {
    store(&y[first], shortened<u16, u32, H>(TORCHOPS_FROM(e) {
      return (Lanes<u32, W>(load<W>(&x[first + e])) + (load<W>(&random[first + e]) >> 16)) >> 16;
    }));
  }
  return y;
}

}  // namespace x86
}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
