// Conversions for float4 (e2m1), whose values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and their
// negatives. An unpacked code is the top four bits of a 32-bit word, whose other bits are
// arbitrary.
#pragma once

#include "convert.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Returns a b + c. `b` must be a power of two, so that the product is exact and fusing changes
// nothing.
TORCHOPS_INLINE f32 scale_and_add(f32 a, f32 b, f32 c) {
#if TORCHOPS_ARCH
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Returns the float32 bits of `origin` plus the fractional index of |x| among the eight magnitudes.
// That index is piecewise linear and concave: the least of 2|x|, |x| + 2, |x| / 2 + 4 and 7.
TORCHOPS_INLINE u32 float4_index(f32 x, f32 origin) {
  const f32 abs_value = magnitude(x);
  const auto on_line = [&](f32 slope, f32 start) {
    return scale_and_add(abs_value, slope, origin + start);
  };
  const i32 low = min_of(bit_cast<i32>(on_line(2, 0)), bit_cast<i32>(on_line(1, 2)));
  const i32 high = min_of(bit_cast<i32>(on_line(0.5f, 4)), bit_cast<i32>(origin + 7));
  return min_of(low, high);
}

TORCHOPS_INLINE u32 with_sign_of(f32 x, u32 word) {
  return bit_cast<u32>(copy_sign(bit_cast<f32>(word), x));
}

// Returns the nearest code, with ties to even, and saturates. `x` must not be NaN. An origin of
// 2^23 makes the adder round the index to an integer.
TORCHOPS_INLINE u32 float4_code(f32 x) { return with_sign_of(x, float4_index(x, 0x1p23f) << 28); }

// Rounds stochastically, with probabilities in steps of 2^-15; using more of the random bits would
// cost more. An origin of 256 leaves the index 15 fraction bits, to which the random bits are
// added.
TORCHOPS_INLINE u32 float4_code(f32 x, u32 random) {
  return with_sign_of(x, (float4_index(x, 256) + (random >> 17)) << 13);
}

TORCHOPS_INLINE f32 float4_value(u32 code) {
#if TORCHOPS_ARCH
  // Shifted to the low end of a float32's exponent, the code is its value times 2^-126.
  return bit_cast<f32>(i32(code) >> 6 & 0x81c00000) * 0x1p126f;
#else
  // Code 1 is the subnormal 0.5. From code 2 on, only the exponent's bias differs from float32.
  const i32 abs_value = code >> 28 & 7;
  const u32 bits = abs_value < 2 ? -abs_value & 0x3f000000 : (abs_value + 252) << 22;
  return bit_cast<f32>(bits | (code & 0x80000000));
#endif
}

// Packs two codes into each byte, with the even-numbered element in the low nibble.
template <int N>
TORCHOPS_INLINE Pack<u8, N / 2> pack_float4(const Pack<u32, N>& codes) {
#if TORCHOPS_ARCH
  constexpr int per_word = min_of(N, 8);
  Pack<Unsigned<per_word / 2>, N / per_word> words;
  TORCHOPS_STATIC_FOR(w, N / per_word) {
    u32 word = 0;
    TORCHOPS_STATIC_FOR(e, per_word)
      word = __funnelshift_l(codes[(w + 1) * per_word - 1 - e], word, 4);
    words[w] = word;
  }
  return bit_cast<Pack<u8, N / 2>>(words);
#else
  const auto& both = reinterpret_cast<const Pack<u64, N / 2>&>(codes);
  Pack<u64, N / 2> bytes;
  TORCHOPS_STATIC_FOR(e, N / 2) bytes[e] = (both[e] >> 28 & 0x0f) | (both[e] >> 56 & 0xf0);
  return convert<u8>(bytes);
#endif
}

template <int N>
TORCHOPS_INLINE Pack<u32, 2 * N> unpack_float4(const Pack<u8, N>& bytes) {
#if TORCHOPS_ARCH
  constexpr int size = min_of(N, 4);
  const auto words = bit_cast<Pack<Unsigned<size>, N / size>>(bytes);
  Pack<u32, 2 * N> codes;
  TORCHOPS_STATIC_FOR(w, N / size) {
    TORCHOPS_STATIC_FOR(e, 2 * size) codes[2 * size * w + e] = u32(words[w]) << (28 - 4 * e);
  }
  return codes;
#else
  Pack<u64, N> both = convert<u64>(bytes);
  TORCHOPS_STATIC_FOR(e, N) both[e] = both[e] << 28 | both[e] << 56;
  return reinterpret_cast<const Pack<u32, 2 * N>&>(both);
#endif
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
