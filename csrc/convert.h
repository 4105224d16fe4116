// Converts packs by the rules of scalar.h, with the instructions that do several lanes at once.
#pragma once

#include "overflow.h"
#include "pack.h"
#include "stochastic.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Specialised where hardware converts `lanes` values between T and float32.
template <class T>
struct Widener {
  static constexpr int lanes = 0;
};
template <class T>
struct Narrower {
  static constexpr int lanes = 0;
};

#if TORCHOPS_ARCH >= 800
template <>
struct Narrower<f16> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, f16* y) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
template <>
struct Narrower<bf16> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, bf16* y) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
#endif

#if TORCHOPS_ARCH >= 890
template <>
struct Widener<e4m3fn> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const e4m3fn* x, f32* y) {
    u16 pair;
    u32 halves;
    memcpy(&pair, x, 2);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    y[0] = widen(f16{u16(halves)});
    y[1] = widen(f16{u16(halves >> 16)});
  }
};
template <>
struct Narrower<e4m3fn> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, e4m3fn* y) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 2);
  }
};
template <>
struct Narrower<e5m2> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, e5m2* y) {
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(x[1]), "f"(x[0]));
    // The instruction only saturates. Inf is the code after the largest number.
    constexpr f32 rounds_to_inf = 61440.0f;
    if (magnitude(x[0]) >= rounds_to_inf) pair += 0x001;
    if (magnitude(x[1]) >= rounds_to_inf) pair += 0x100;
    memcpy(y, &pair, 2);
  }
};
#endif

#ifdef TORCHOPS_AVX2
// Assembly, because parsing <immintrin.h> would double the time to compile a user's function.
using EightFloats = f32 __attribute__((vector_size(32), aligned(4), may_alias));
using EightHalves = u16 __attribute__((vector_size(16), aligned(2), may_alias));

template <>
struct Widener<f16> {
  static constexpr int lanes = 8;
  TORCHOPS_INLINE static void run(const f16* x, f32* y) {
    EightFloats floats;
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "xm"(*reinterpret_cast<const EightHalves*>(x)));
    *reinterpret_cast<EightFloats*>(y) = floats;
  }
};
template <>
struct Narrower<f16> {
  static constexpr int lanes = 16;  // a whole register, so that the next load can be forwarded
  TORCHOPS_INLINE static void run(const f32* x, f16* y) {
    EightFloats all;
    EightHalves high;
    asm("vcvtps2ph $0, %2, %x0; vcvtps2ph $0, %3, %1; vinserti128 $1, %1, %0, %0"
        : "=&x"(all), "=&x"(high)
        : "x"(*reinterpret_cast<const EightFloats*>(x)),
          "x"(*reinterpret_cast<const EightFloats*>(x + 8)));
    *reinterpret_cast<EightFloats*>(y) = all;
  }
};

// The low halves of 64-bit integers. Left alone, the compiler takes five permutes for this.
struct LowWords {
  static constexpr int lanes = 8;
  TORCHOPS_INLINE static void run(const void* x, void* y) {
    EightFloats words;
    asm("vshufps $0x88, %2, %1, %0; vpermq $0xd8, %0, %0"
        : "=x"(words)
        : "x"(static_cast<const EightFloats*>(x)[0]), "xm"(static_cast<const EightFloats*>(x)[1]));
    *static_cast<EightFloats*>(y) = words;
  }
};
#else
struct LowWords {
  static constexpr int lanes = 0;
};
#endif

template <class Unit, int N>
constexpr bool fits_lanes = Unit::lanes != 0 && N % greater(Unit::lanes, 1) == 0;

template <class Unit, class To, class From, int N>
TORCHOPS_INLINE Pack<To, N> convert_with(const Pack<From, N>& x) {
  Pack<To, N> y;
  TORCHOPS_EACH_LANE(e, N / Unit::lanes) Unit::run(&x[e * Unit::lanes], &y[e * Unit::lanes]);
  return y;
}

template <class To, class From, int N>
TORCHOPS_INLINE Pack<To, N> convert(const Pack<From, N>& x) {
  if constexpr (!same<To, From> && fits_lanes<Widener<From>, N>) {
    if constexpr (same<To, f32>) return convert_with<Widener<From>, f32>(x);
    else return convert<To>(convert_with<Widener<From>, f32>(x));
  } else if constexpr (!same<To, From> && fits_lanes<Narrower<To>, N>) {
    if constexpr (same<From, f32>) {
      return convert_with<Narrower<To>, To>(x);
    } else {
      Pack<f32, N> floats;
      TORCHOPS_EACH_LANE(e, N) floats[e] = before_narrowing(x[e]);
      return convert<To>(floats);
    }
  } else if constexpr (sizeof(From) == 8 && sizeof(To) == 4 && !is_float<From> && !is_float<To> &&
                       fits_lanes<LowWords, N>) {
    return convert_with<LowWords, To>(x);
  } else {
    Pack<To, N> y;
    TORCHOPS_EACH_LANE(e, N) y[e] = convert<To>(x[e]);
    return y;
  }
}

// For generated kernels, which know both dtypes: the steps that come before `convert<To>`.
template <class To, class From>
struct CarrierOf {
  static constexpr Format f = format(carrier(Tag<From>::dtype, Tag<To>::dtype, false));
  using type = Choose<f.is_float(), Choose<f.size == 4, f32, f64>,
                      Choose<f.kind == Kind::signed_integer, i64, u64>>;
};
template <class To, class From>
using Carrier = typename CarrierOf<To, From>::type;

template <class To, class From>
TORCHOPS_INLINE Carrier<To, From> saturate(From x) {
  using C = Carrier<To, From>;
  constexpr Bounds<C> bounds = Bounds<C>::of(Tag<To>::dtype);
  return bounds.active ? bounds.clamp(convert<C>(x)) : convert<C>(x);
}

template <class To, class From>
TORCHOPS_INLINE Carrier<To, From> pick_neighbour(From x, u32 random) {
  using C = Carrier<To, From>;
  constexpr Neighbours<C> neighbours = Neighbours<C>::of(Tag<To>::dtype);
  return neighbours.pick(convert<C>(x), random);
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
