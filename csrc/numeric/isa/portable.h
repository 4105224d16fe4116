// What every processor has. These are also the traits of code for the GPU, which uses none of them.
#pragma once

#include "../base.h"

#ifndef __CUDACC_RTC__
#include "vector.h"
#endif

namespace torchops::detail::isa {

struct portable {
  // Of a register.
  static constexpr int bytes = 16;
  // Whether a multiply-add is one instruction.
  static constexpr bool has_fma = false;

#ifndef __CUDACC_RTC__
  // Stores past the cache, which saves reading the line first. `to` is aligned.
  template <class Register>
  TORCHOPS_HOST static void stream(Register* to, Register value) {
#ifdef __x86_64__
    asm("movntdq %1, %0" : "=m"(*to) : "x"(value));
#else
    *to = value;
#endif
  }

  TORCHOPS_HOST static void store_fence() {
#ifdef __x86_64__
    asm volatile("sfence" ::: "memory");
#endif
  }
#endif
};

}  // namespace torchops::detail::isa
