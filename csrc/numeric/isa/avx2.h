// The traits of x86-64 with AVX2, F16C and FMA.
#pragma once

#include "portable.h"

#ifndef TORCHOPS_X86_FEATURES
#define TORCHOPS_X86_FEATURES "avx2,f16c,fma"
#endif
#define TORCHOPS_X86_CODE TORCHOPS_HOST __attribute__((target(TORCHOPS_X86_FEATURES)))

namespace torchops::detail::isa {

struct avx2 : portable {
  static constexpr int bytes = 32;
  static constexpr bool has_fma = true;
  // This says whether instructions convert floats to and from unsigned and 64-bit integers.
  static constexpr bool converts_all_integers = false;

  template <class Register>
  TORCHOPS_X86_CODE static void store_non_temporal(Register* to, Register value) {
    asm("vmovntdq %1, %0" : "=m"(*to) : "v"(value));
  }

  // Truncates the lesser of `x` and `high` to int32, and gives 0 for NaN.
  template <class Words, class Reals>
  TORCHOPS_X86_CODE static Words truncate(Reals x, Reals high) {
    Words y;
    x = x == x ? x : 0;
    if constexpr (sizeof(x[0]) == 4)
      asm("vminps %2, %1, %1; vcvttps2dq %1, %0" : "=x"(y), "+x"(x) : "x"(high));
    else asm("vminpd %2, %1, %1; vcvttpd2dq %1, %0" : "=x"(y), "+x"(x) : "x"(high));
    return y;
  }

  // Returns whether `a & b` has any bit set.
  TORCHOPS_X86_CODE static bool share_bits(Vec<u32, 32> a, Vec<u32, 32> b) {
    bool found;
    asm("vptest %1, %2" : "=@ccnz"(found) : "x"(a), "x"(b));
    return found;
  }

  // Concatenates two registers into one of twice the width.
  TORCHOPS_X86_CODE static Vec<u8, 32> join(Vec<u8, 16> low, Vec<u8, 16> high) {
    Vec<u8, 32> both;
    asm("vinserti128 $1, %2, %t1, %0" : "=x"(both) : "x"(low), "x"(high));
    return both;
  }
};

}  // namespace torchops::detail::isa
