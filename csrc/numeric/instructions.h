// The hardware instructions that convert several values at once, held to the rules of scalar.h.
#pragma once

#include "scalar.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Specialised where `run` converts `lanes` values.
template <class To, class From, class = void>
struct Instruction {
  static constexpr int lanes = 0;
};

#if TORCHOPS_ARCH >= 800
template <>
struct Instruction<f16, f32> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, f16* y) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
template <>
struct Instruction<bf16, f32> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, bf16* y) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
// Left alone, the compiler moves the high half down and then up again.
template <>
struct Instruction<f32, bf16> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const bf16* x, f32* y) {
    u32 pair;
    memcpy(&pair, x, 4);
    y[0] = bit_cast<f32>(pair << 16), y[1] = bit_cast<f32>(pair & 0xffff0000);
  }
};
#endif

#if TORCHOPS_ARCH >= 890
template <>
struct Instruction<f32, e4m3fn> {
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
struct Instruction<e4m3fn, f32> {
  static constexpr int lanes = 2;
  TORCHOPS_DEVICE static void run(const f32* x, e4m3fn* y) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 2);
  }
};
template <>
struct Instruction<e5m2, f32> {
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
typedef f32 EightFloats __attribute__((vector_size(32), aligned(4), may_alias));
typedef i32 EightWords __attribute__((vector_size(32), aligned(4), may_alias));
typedef f64 FourDoubles __attribute__((vector_size(32), aligned(4), may_alias));
typedef u16 EightHalves __attribute__((vector_size(16), aligned(2), may_alias));

template <>
struct Instruction<f32, f16> {
  static constexpr int lanes = 8;
  TORCHOPS_INLINE static void run(const f16* x, f32* y) {
    EightFloats floats;
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "xm"(*reinterpret_cast<const EightHalves*>(x)));
    *reinterpret_cast<EightFloats*>(y) = floats;
  }
};
template <>
struct Instruction<f16, f32> {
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

// Left alone, the compiler takes five permutes for this.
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
template <class From>
struct Instruction<i32, From, Choose<same<From, i64> || same<From, u64>, void, bool>> : LowWords {};
template <class From>
struct Instruction<u32, From, Choose<same<From, i64> || same<From, u64>, void, bool>> : LowWords {};

// The instruction gives the lowest int32 for whatever is out of range, and for NaN.
template <>
struct Instruction<i32, f32> {
  static constexpr int lanes = 8;
  TORCHOPS_INLINE static void run(const f32* x, i32* y) {
    const EightFloats floats = *reinterpret_cast<const EightFloats*>(x);
    EightWords words;
    asm("vcvttps2dq %1, %0" : "=x"(words) : "x"(floats));
    *reinterpret_cast<EightWords*>(y) = (words ^ (floats >= 0x1p31f)) & (floats == floats);
  }
};
template <>
struct Instruction<i32, f64> {
  static constexpr int lanes = 8;
  TORCHOPS_INLINE static void run(const f64* x, i32* y) {
    const FourDoubles highest = FourDoubles{} + 0x7fffffff;
    FourDoubles low = reinterpret_cast<const FourDoubles*>(x)[0],
                high = reinterpret_cast<const FourDoubles*>(x)[1];
    low = low == low ? low : 0, high = high == high ? high : 0;
    asm("vminpd %2, %0, %0; vminpd %2, %1, %1; vcvttpd2dq %0, %x0; vcvttpd2dq %1, %x1;"
        "vinserti128 $1, %x1, %0, %0"
        : "+&x"(low), "+&x"(high)
        : "x"(highest));
    *reinterpret_cast<FourDoubles*>(y) = low;
  }
};
#endif

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
