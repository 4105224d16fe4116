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

// The fnuz formats have no instruction. They go four at a time, as the bytes of a word.

// All ones in each byte whose top bit is set.
TORCHOPS_DEVICE u32 where_top_bit(u32 bytes) {
  u32 mask;
  asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(mask) : "r"(bytes));
  return mask;
}

// With its exponent moved into place, a value is a bfloat16 that is too small by a power of two.
template <class From>
struct Instruction<f32, From, Choose<same<From, e4m3fnuz> || same<From, e5m2fnuz>, void, bool>> {
  static constexpr int lanes = 4;
  TORCHOPS_DEVICE static void run(const From* x, f32* y) {
    constexpr Format f = format<From>();
    constexpr u32 kept = (0x8000 | 0x7f << (7 - f.mantissa)) * 0x10001u;
    constexpr u32 factor = (254 - f.bias) * 0x800080u;
    u32 bytes;
    memcpy(&bytes, x, 4);
    const u32 nan = bytes & ~((bytes & 0x7f7f7f7f) + 0x7f7f7f7f);
    TORCHOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      u32 pair, nans;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(half ? 0xb3a2 : 0x9180));
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(nans) : "r"(nan), "r"(half ? 0xbbaa : 0x9988));
      pair = (pair << (7 - f.mantissa) & kept) | nans;
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(0x80008000));
      y[2 * half] = bit_cast<f32>(pair << 16), y[2 * half + 1] = bit_cast<f32>(pair & 0xffff0000);
    }
  }
};

// The code of x is that of 2x in the format's twin, which has an instruction. The twin lacks the
// top codes, so from 2 on it is the twin's code of x, with the exponent raised.
template <class To>
struct Instruction<To, f32, Choose<same<To, e4m3fnuz> || same<To, e5m2fnuz>, void, bool>> {
  static constexpr int lanes = 4;
  TORCHOPS_DEVICE static void run(const f32* x, To* y) {
    constexpr u32 ones = 0x01010101, sizes = 0x7f7f7f7f;
    const u32 plain = twins(x[0], x[1], x[2], x[3]), size = plain & sizes;
    const u32 doubled = twins(2 * x[0], 2 * x[1], 2 * x[2], 2 * x[3]);
    const u32 raised = size + (ones << format<To>().mantissa), large = where_top_bit(2 * size);
    const u32 nan = where_top_bit(size + ones);
    const u32 code = ((raised & large) | (doubled & ~large) | where_top_bit(raised)) & sizes & ~nan;
    const u32 bytes = code | (((plain & (code + sizes)) | nan) & ~sizes);
    memcpy(y, &bytes, 4);
  }

 private:
  TORCHOPS_DEVICE static u32 twins(f32 a, f32 b, f32 c, f32 d) {
#define TORCHOPS_CONVERT(type)                                                                \
  asm("{.reg .b16 low, high; cvt.rn.satfinite." type ".f32 low, %2, %1; cvt.rn.satfinite." type \
      ".f32 high, %4, %3; mov.b32 %0, {low, high};}"                                          \
      : "=r"(bytes)                                                                           \
      : "f"(a), "f"(b), "f"(c), "f"(d))
    u32 bytes;
    if constexpr (same<To, e4m3fnuz>) TORCHOPS_CONVERT("e4m3x2");
    else TORCHOPS_CONVERT("e5m2x2");
#undef TORCHOPS_CONVERT
    return bytes;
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

typedef i16 SixteenShorts __attribute__((vector_size(32), aligned(2), may_alias));

// NaN becomes all ones, which saves a blend.
template <>
struct Instruction<bf16, f32> {
  static constexpr int lanes = 16;
  TORCHOPS_INLINE static void run(const f32* x, bf16* y) {
    typedef u32 Bits __attribute__((vector_size(32)));
    EightWords halves[2];
#pragma GCC unroll 2
    for (int r = 0; r < 2; ++r) {
      const EightFloats floats = reinterpret_cast<const EightFloats*>(x)[r];
      halves[r] =
          EightWords(Bits(floats) + 0x7fff + (Bits(floats) >> 16 & 1)) >> 16 | (floats != floats);
    }
    asm("vpackssdw %1, %0, %0; vpermq $0xd8, %0, %0" : "+x"(halves[0]) : "x"(halves[1]));
    *reinterpret_cast<EightWords*>(y) = halves[0];
  }
};

// Whether no value is NaN, or past the largest bfloat16.
template <int N>
TORCHOPS_INLINE bool are_within_bf16(const f32* x) {
  typedef u32 Bits __attribute__((vector_size(32), aligned(4), may_alias));
  Bits largest = reinterpret_cast<const Bits*>(x)[0] << 1;
#pragma GCC unroll 4
  for (int r = 1; r < N / 8; ++r) {
    const Bits size = reinterpret_cast<const Bits*>(x)[r] << 1;
    largest = largest > size ? largest : size;
  }
  return !__builtin_ia32_movmskps256(EightFloats((largest >> 1) + (0x7fffffff - 0x7f7f0000)));
}

// The high halves of 16 values, once the high halves of `random` are added to their low ones.
TORCHOPS_INLINE void add_and_shorten(const f32* x, const u32* random, bf16* y) {
  typedef u32 Bits __attribute__((vector_size(32), aligned(4), may_alias));
  EightWords halves[2];
#pragma GCC unroll 2
  for (int r = 0; r < 2; ++r) {
    const Bits fraction = reinterpret_cast<const Bits*>(random)[r] >> 16;
    halves[r] = EightWords(reinterpret_cast<const Bits*>(x)[r] + fraction) >> 16;
  }
  asm("vpackssdw %1, %0, %0; vpermq $0xd8, %0, %0" : "+x"(halves[0]) : "x"(halves[1]));
  *reinterpret_cast<EightWords*>(y) = halves[0];
}

// Each word as a signed byte, clamped, with the words of the four registers interleaved.
TORCHOPS_INLINE EightWords packed(const EightWords (&words)[4]) {
  EightWords low, high;
  asm("vpackssdw %3, %2, %0; vpackssdw %5, %4, %1; vpacksswb %1, %0, %0"
      : "=&x"(low), "=&x"(high)
      : "x"(words[0]), "x"(words[1]), "x"(words[2]), "x"(words[3]));
  return low;
}

// As nearest_code, but the signs are added to the bytes, and NaN is a value past the largest.
template <class To>
struct Instruction<To, f32, Choose<same<To, e4m3fn> || same<To, e5m2>, void, bool>> {
  static constexpr int lanes = 32;
  TORCHOPS_INLINE static void run(const f32* x, To* y) {
    constexpr Format f = format<To>();
    constexpr int dropped = 23 - f.mantissa, least = (127 + f.min_exponent()) << 23;
    constexpr f32 limit = f32(f.has_inf() ? power_of_two(f.max_exponent() + 1) : f.max());
    constexpr i32 nan = (0x7f << dropped) + least - (1 << 23);
    EightWords bits[4], codes[4];
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      bits[r] = reinterpret_cast<const EightWords*>(x)[r];
      EightWords size = bits[r] & 0x7fffffff, exponent;
      asm("vminps %0, %2, %0; vpminsd %3, %0, %0; vpand %4, %0, %1; vpmaxsd %5, %1, %1"
          : "+&x"(size), "=&x"(exponent)
          : "x"(EightFloats{} + limit), "xm"(EightWords{} + nan), "xm"(EightWords{} + 0x7f800000),
            "xm"(EightWords{} + least));
      const EightWords anchor =
          exponent + (exponent >> dropped) + ((dropped << 23) - (least >> dropped));
      codes[r] = EightWords(EightFloats(size) + EightFloats(anchor)) & 0x7f;
    }
    const EightWords b = packed(codes) | (packed(bits) & i32(0x80808080));
    *reinterpret_cast<EightWords*>(y) = EightWords{b[0], b[4], b[1], b[5], b[2], b[6], b[3], b[7]};
  }
};

// Moved down by a bit, an e4m3 is a float16 that is 256 times too small.
template <>
struct Instruction<f32, e4m3fn> {
  static constexpr int lanes = 16;
  TORCHOPS_INLINE static void run(const e4m3fn* x, f32* y) {
    SixteenShorts halves;
    asm("vpmovsxbw %1, %0" : "=x"(halves) : "xm"(*reinterpret_cast<const EightHalves*>(x)));
    halves = (halves << 7 & i16(0xbfff)) | ((halves & 0x7f) == 0x7f);
    EightFloats low, high;
    asm("vcvtph2ps %x2, %0; vextracti128 $1, %2, %x1; vcvtph2ps %x1, %1"
        : "=&x"(low), "=x"(high)
        : "x"(halves));
    reinterpret_cast<EightFloats*>(y)[0] = low * 256;
    reinterpret_cast<EightFloats*>(y)[1] = high * 256;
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
