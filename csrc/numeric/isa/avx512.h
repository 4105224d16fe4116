// The traits of x86-64 with the AVX-512 of Skylake and Zen 4. The bfloat16 conversion instruction
// is not used, because it flushes subnormals.
#pragma once

#define TORCHOPS_X86_FEATURES "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl"

#include "avx2.h"

namespace torchops::detail::isa {

struct avx512 : avx2 {
  static constexpr int bytes = 64;
  static constexpr bool converts_all_integers = true;

  template <class Words, class Reals>
  TORCHOPS_X86_CODE static Words truncate(Reals x, Reals high) {
    Words y;
    u16 mask;
#define TORCHOPS_TRUNCATE(p)                                                           \
  asm("vcmpord" p " %1, %1, %2; vmin" p " %3, %1, %1; vcvtt" p "2dq %1, %0%{%2%}%{z%}" \
      : "=v"(y), "+v"(x), "=Yk"(mask)                                                  \
      : "v"(high))
    if constexpr (sizeof(x[0]) == 4) TORCHOPS_TRUNCATE("ps");
    else TORCHOPS_TRUNCATE("pd");
#undef TORCHOPS_TRUNCATE
    return y;
  }

  using avx2::share_bits;
  TORCHOPS_X86_CODE static bool share_bits(Vec<u32, 64> a, Vec<u32, 64> b) {
    bool found;
    u16 mask;
    asm("vptestmd %2, %3, %1; kortestw %1, %1" : "=@ccnz"(found), "=k"(mask) : "v"(a), "v"(b));
    return found;
  }

  using avx2::join;
  TORCHOPS_X86_CODE static Vec<u8, 64> join(Vec<u8, 32> low, Vec<u8, 32> high) {
    Vec<u8, 64> both;
    asm("vinserti64x4 $1, %2, %g1, %0" : "=v"(both) : "v"(low), "v"(high));
    return both;
  }
};

}  // namespace torchops::detail::isa
