// The GPU's instructions that convert several values at once, held to the rules of scalar.h.
#pragma once

#include "scalar.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Specialised where `run` converts `pack_size` values.
template <class To, class From, class = void>
struct Instruction {
  static constexpr int pack_size = 0;
};

#if TORCHOPS_ARCH >= 800
template <>
struct Instruction<f16, f32> {
  static constexpr int pack_size = 2;
  TORCHOPS_DEVICE static void run(const f32* x, f16* y) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
template <>
struct Instruction<bf16, f32> {
  static constexpr int pack_size = 2;
  TORCHOPS_DEVICE static void run(const f32* x, bf16* y) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 4);
  }
};
// Left alone, the compiler moves the high half down and then up again.
template <>
struct Instruction<f32, bf16> {
  static constexpr int pack_size = 2;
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
  static constexpr int pack_size = 2;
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
  static constexpr int pack_size = 2;
  TORCHOPS_DEVICE static void run(const f32* x, e4m3fn* y) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(x[1]), "f"(x[0]));
    memcpy(y, &pair, 2);
  }
};
template <>
struct Instruction<e5m2, f32> {
  static constexpr int pack_size = 2;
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

// The bytes of four values in e4m3fn or e5m2; those past its range become its largest.
template <class To>
TORCHOPS_DEVICE u32 four_saturated(f32 a, f32 b, f32 c, f32 d) {
#define TORCHOPS_CONVERT(type)                                                                  \
  asm("{.reg .b16 low, high; cvt.rn.satfinite." type ".f32 low, %2, %1; cvt.rn.satfinite." type \
      ".f32 high, %4, %3; mov.b32 %0, {low, high};}"                                            \
      : "=r"(bytes)                                                                             \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  u32 bytes;
  if constexpr (is_same<To, e4m3fn>) TORCHOPS_CONVERT("e4m3x2");
  else TORCHOPS_CONVERT("e5m2x2");
#undef TORCHOPS_CONVERT
  return bytes;
}

// The fnuz formats have no instruction. They go four at a time, as the bytes of a word.

// All ones in each byte whose top bit is set.
TORCHOPS_DEVICE u32 where_top_bit(u32 bytes) {
  u32 mask;
  asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(mask) : "r"(bytes));
  return mask;
}

// With its exponent moved into place, a value is a bfloat16 that is too small by a power of two.
template <class From>
struct Instruction<f32, From,
                   Conditional<is_same<From, e4m3fnuz> || is_same<From, e5m2fnuz>, void, bool>> {
  static constexpr int pack_size = 4;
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
struct Instruction<To, f32,
                   Conditional<is_same<To, e4m3fnuz> || is_same<To, e5m2fnuz>, void, bool>> {
  static constexpr int pack_size = 4;
  TORCHOPS_DEVICE static void run(const f32* x, To* y) {
    constexpr u32 ones = 0x01010101, abs_mask = 0x7f7f7f7f;
    using Twin = Conditional<is_same<To, e4m3fnuz>, e4m3fn, e5m2>;
    const u32 plain = four_saturated<Twin>(x[0], x[1], x[2], x[3]), abs_value = plain & abs_mask;
    const u32 doubled = four_saturated<Twin>(2 * x[0], 2 * x[1], 2 * x[2], 2 * x[3]);
    const u32 raised = abs_value + (ones << format<To>().mantissa),
              large = where_top_bit(2 * abs_value);
    const u32 nan = where_top_bit(abs_value + ones);
    const u32 code =
        ((raised & large) | (doubled & ~large) | where_top_bit(raised)) & abs_mask & ~nan;
    const u32 bytes = code | (((plain & (code + abs_mask)) | nan) & ~abs_mask);
    memcpy(y, &bytes, 4);
  }
};
#endif

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
