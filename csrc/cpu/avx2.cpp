// The CPU kernels for AVX2 with F16C and FMA.
#ifdef __x86_64__
#define TORCHOPS_AVX2

// Everything shared with other files is included before the instruction set changes.
#include "isa.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,fma")
#endif

#include "isa_kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

namespace torchops::detail::cpu {

const InstructionSet kAvx2{"avx2", cast_kernel, find_overflow_kernel, shuffle_rows};

}  // namespace torchops::detail::cpu
#endif
