// The GPU's instructions that convert several values at once, adapted to follow the rules of
// scalar.h.
#pragma once

#include "scalar.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// In a specialisation, `run` converts `pack_size` values. A `pack_size` of 0 means that there is no
// instruction.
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
// This is written on the whole word, or the compiler would shift the high half down and then up
// again.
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
    // The instruction always saturates. The code of inf follows that of the largest finite value,
    // 57344, and values round to it from half a step above.
    constexpr f32 rounds_to_inf = 61440.0f;
    if (magnitude(x[0]) >= rounds_to_inf) pair += 0x001;
    if (magnitude(x[1]) >= rounds_to_inf) pair += 0x100;
    memcpy(y, &pair, 2);
  }
};

// Converts four values to the bytes of a word, in e4m3fn or e5m2. Values out of range saturate.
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

// The fnuz formats have no instruction. They are converted four at a time, as the bytes of a word.

// Returns 0xff in each byte whose top bit is set, and 0 in the others. A prmt selector of 8 or more
// replicates a byte's sign.
TORCHOPS_DEVICE u32 where_top_bit(u32 bytes) {
  u32 mask;
  asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(mask) : "r"(bytes));
  return mask;
}

// With its exponent and mantissa shifted into place, a code is a bfloat16 that is too small by
// 2^(127 - bias). One bf16x2 multiply corrects two values, subnormals included.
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
    // The top bit of a byte of `nan` is set where the code is 0x80, the format's only NaN.
    const u32 nan = bytes & ~((bytes & 0x7f7f7f7f) + 0x7f7f7f7f);
    TORCHOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      u32 pair, nans;
      // The first prmt sign-extends two codes to 16 bits each; the second spreads their NaN flags.
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(half ? 0xb3a2 : 0x9180));
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(nans) : "r"(nan), "r"(half ? 0xbbaa : 0x9988));
      pair = (pair << (7 - f.mantissa) & kept) | nans;
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(0x80008000));
      y[2 * half] = bit_cast<f32>(pair << 16), y[2 * half + 1] = bit_cast<f32>(pair & 0xffff0000);
    }
  }
};

// Each fnuz format has a twin, e4m3fn or e5m2, which has an instruction and whose bias is one less.
// So the code of x is the twin's code of 2x. The twin spends its top codes on inf or NaN, so for
// |x| >= 2 this takes the twin's code of x and adds one to its exponent.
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
    // A raised code that carries into the top bit saturates to 0x7f.
    const u32 code =
        ((raised & large) | (doubled & ~large) | where_top_bit(raised)) & abs_mask & ~nan;
    // The sign is kept only for a non-zero code, as there is no -0. NaN is the sign bit alone.
    const u32 bytes = code | (((plain & (code + abs_mask)) | nan) & ~abs_mask);
    memcpy(y, &bytes, 4);
  }
};
#endif

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
