// Converts packs by the rules of scalar.h, choosing the fastest route for each pair of dtypes.
#pragma once

#include "cuda_instructions.h"
#include "overflow.h"
#include "pack.h"
#include "stochastic.h"

#ifdef TORCHOPS_X86_FEATURES
#include "x86_convert.h"
#endif

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

template <class To, class From, int N>
constexpr bool has_instruction =
    Instruction<To, From>::pack_size != 0 && N % max_of(Instruction<To, From>::pack_size, 1) == 0;

// Converts four values to the four bytes of a word. The halves are joined in PTX because the
// compiler would first take their bytes apart.
template <class To, class From>
TORCHOPS_INLINE u32 two_pairs(const From* x) {
  Pack<To, 2> low, high;
  Instruction<To, From>::run(x, &low[0]);
  Instruction<To, From>::run(x + 2, &high[0]);
  u32 word = 0;
#if TORCHOPS_ARCH
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(bit_cast<u16>(low)), "h"(bit_cast<u16>(high)));
#endif
  return word;
}

template <class To, class From, int N>
TORCHOPS_INLINE Pack<To, N> convert(const Pack<From, N>& x) {
  constexpr Format to = format<To>();
  if constexpr (is_same<To, From> && !is_same<To, b8>) {
    return x;
#ifdef TORCHOPS_X86_FEATURES
  } else if constexpr (N % 8 == 0) {
    return x86::convert_pack<To>(x);
#endif
  } else if constexpr (Instruction<To, From>::pack_size == 2 && to.size == 1 && N % 4 == 0) {
    Pack<u32, N / 4> words;
    TORCHOPS_STATIC_FOR(w, N / 4) words[w] = two_pairs<To>(&x[4 * w]);
    return bit_cast<Pack<To, N>>(words);
  } else if constexpr (has_instruction<To, From, N>) {
    constexpr int pack_size = Instruction<To, From>::pack_size;
    Pack<To, N> y;
    TORCHOPS_STATIC_FOR(e, N / pack_size)
      Instruction<To, From>::run(&x[e * pack_size], &y[e * pack_size]);
    return y;
  } else if constexpr (has_instruction<f32, From, N>) {
    return convert<To>(convert<f32>(x));
  } else if constexpr (has_instruction<To, f32, N> && to.is_float()) {
    Pack<f32, N> floats;
    TORCHOPS_STATIC_FOR(e, N) floats[e] = before_narrowing(x[e]);
    return convert<To>(floats);
  } else {
    return convert_elements<To>(x);
  }
}

// Converts one value in a generated kernel. On the GPU, an instruction for two values beats the
// software conversion even with one of them unused.
template <class To, class From>
TORCHOPS_INLINE To convert_one(From x) {
  if constexpr (Instruction<To, From>::pack_size == 2 && !is_same<From, bf16>)
    return convert<To>(Pack<From, 2>{From{}, x})[1];
  else return convert<To>(x);
}

// Rounds `x` to a 16- or 8-bit float, and returns that value as a float32.
template <class Narrow>
TORCHOPS_INLINE f32 rounded_to(f32 x) {
#if TORCHOPS_ARCH >= 800
  if constexpr (is_same<Narrow, bf16>) {
    // A bfloat16 in the high half of a word, with zero in the low half, is already its float32.
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
    return bit_cast<f32>(pair);
  }
#endif
  return convert_one<f32>(convert_one<Narrow>(x));
}

// Generated kernels know both dtypes at compile time. They use this type, `saturate` and
// `pick_neighbour` for the steps of a cast that come before `convert<To>`.
template <class To, class From>
struct ComputeTypeOf {
  static constexpr Format f = format(compute_dtype(Tag<From>::dtype, Tag<To>::dtype, false));
  using type = Conditional<f.is_float(), Conditional<f.size == 4, f32, f64>,
                           Conditional<f.kind == Kind::signed_integer, i64, u64>>;
};
template <class To, class From>
using ComputeType = typename ComputeTypeOf<To, From>::type;

#ifndef __CUDACC__
// These bounds are not const because g++ emits the min and max instructions only for bounds that it
// does not know.
template <class To, class C>
inline Bounds<C> unknown_bounds = Bounds<C>::of(Tag<To>::dtype);
#endif

template <class To, class From>
TORCHOPS_INLINE ComputeType<To, From> saturate(From x) {
  using C = ComputeType<To, From>;
  constexpr Bounds<C> bounds = Bounds<C>::of(Tag<To>::dtype);
#ifndef __CUDACC__
  if constexpr (bounds.active && is_float<C>) return unknown_bounds<To, C>.clamp(convert<C>(x));
#endif
  return bounds.active ? bounds.clamp(convert<C>(x)) : convert<C>(x);
}

template <class To, class From>
TORCHOPS_INLINE ComputeType<To, From> pick_neighbour(From x, u32 random) {
  using C = ComputeType<To, From>;
  constexpr Neighbours<C> neighbours = Neighbours<C>::of(Tag<To>::dtype);
  return neighbours.pick(convert<C>(x), random);
}

// Returns the random bits for a cursor's pack, whose positions are operand K plus `offset`.
template <int K, class IO>
TORCHOPS_INLINE Pack<u32, IO::pack_size> random_bits_of(const IO& io, u64 key, u64 offset) {
  const auto& positions = io.template positions<K>();
  Pack<u32, IO::pack_size> random;
  TORCHOPS_STATIC_FOR(e, IO::pack_size) random[e] = random_bits(key, positions[e] + offset);
  return random;
}

// Rounds a pack stochastically. `random(e)` gives the random bits for element e.
template <class To, int N, class Random, class ToUnitFloat = ByShifting>
TORCHOPS_INLINE Pack<To, N> round_stochastic(const Pack<f32, N>& x, const Random& random,
                                             ToUnitFloat above_one = {}) {
  constexpr Neighbours<f32> usual = Neighbours<f32>::of(Tag<To>::dtype);
  Pack<f32, N> picked;
#if TORCHOPS_ARCH >= 890
  // One overflow test for the pack saves two tests for each value: whether it is in range, and
  // whether it converts to inf.
  if constexpr (is_same<To, e5m2> && N % 4 == 0) {
    Neighbours<f32> neighbours = usual;
    neighbours.saturates = true;
    f32 largest = 0;
    TORCHOPS_STATIC_FOR(e, N) largest = fmaxf(largest, magnitude(picked[e] = x[e]));
    const bool overflows = __builtin_expect(largest > neighbours.max, false);
    if (overflows) {
      TORCHOPS_STATIC_FOR(e, N) {
        if (magnitude(x[e]) > neighbours.max) picked[e] = rounded_to<To>(x[e]);
      }
    }
    TORCHOPS_STATIC_FOR(e, N) picked[e] = neighbours.pick(picked[e], random(e), above_one);
    if (overflows) return convert<To>(picked);
    Pack<u32, N / 4> words;
    TORCHOPS_STATIC_FOR(w, N / 4) {
      const f32* four = &picked[4 * w];
      words[w] = four_saturated<To>(four[0], four[1], four[2], four[3]);
    }
    return bit_cast<Pack<To, N>>(words);
  } else
#endif
  {
    TORCHOPS_STATIC_FOR(e, N) picked[e] = usual.pick(x[e], random(e), above_one);
    return convert<To>(picked);
  }
}

// Rounds a pack stochastically to bfloat16. Within its finite range, that is an addition and a
// shift.
template <int N>
TORCHOPS_INLINE Pack<bf16, N> round_stochastic_bf16(const Pack<f32, N>& x,
                                                    const Pack<u32, N>& random) {
#ifdef TORCHOPS_X86_FEATURES
  if constexpr (N % 8 == 0) {
    constexpr f32 largest = f32(format<bf16>().max());
    if (__builtin_expect(x86::all_within(x, largest), true)) return x86::add_and_shorten(x, random);
  }
#endif
  return round_stochastic<bf16>(x, [&](int e) { return random[e]; });
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
