// The traits of the baseline instruction set, which every CPU has. GPU code is compiled with these
// too, but uses none of them.
#pragma once

#include "../base.h"

#ifndef __CUDACC_RTC__
#include "vector.h"
#endif

namespace torchops::detail::isa {

struct portable {
  // A SIMD register has this many bytes.
  static constexpr int bytes = 16;
  // This says whether there is a fused multiply-add instruction.
  static constexpr bool has_fma = false;

#ifndef __CUDACC_RTC__
  // This is a non-temporal store, which bypasses the cache and so saves reading the line first.
  // `to` must be aligned to the register.
  template <class Register>
  TORCHOPS_HOST static void store_non_temporal(Register* to, Register value) {
#ifdef __x86_64__
    asm("movntdq %1, %0" : "=m"(*to) : "x"(value));
#else
    *to = value;
#endif
  }

  // Orders the non-temporal stores before any later store, as other threads see them.
  TORCHOPS_HOST static void store_fence() {
#ifdef __x86_64__
    asm volatile("sfence" ::: "memory");
#endif
  }
#endif
};

}  // namespace torchops::detail::isa
