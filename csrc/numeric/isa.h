// Defines `Isa`, the traits of the CPU instruction set that the translation unit is compiled for.
// To choose a set, define TORCHOPS_ISA as its name before including any header, and put the code
// for it between TORCHOPS_BEGIN_ISA and TORCHOPS_END_ISA. Headers whose code other translation
// units share must be included before that.
#pragma once

#include "base.h"

#define TORCHOPS_QUOTED(text) #text
// clang-format off
#define TORCHOPS_TRAITS_OF(name) TORCHOPS_QUOTED(isa/name.h)
// clang-format on
#include TORCHOPS_TRAITS_OF(TORCHOPS_ISA)

#define TORCHOPS_ISA_PRAGMA(text) _Pragma(TORCHOPS_QUOTED(text))
#if !defined(TORCHOPS_X86_FEATURES)
#define TORCHOPS_BEGIN_ISA
#define TORCHOPS_END_ISA
#elif defined(__clang__)
#define TORCHOPS_BEGIN_ISA \
  TORCHOPS_ISA_PRAGMA(     \
      clang attribute push(__attribute__((target(TORCHOPS_X86_FEATURES))), apply_to = function))
#define TORCHOPS_END_ISA TORCHOPS_ISA_PRAGMA(clang attribute pop)
#else
#define TORCHOPS_BEGIN_ISA TORCHOPS_ISA_PRAGMA(GCC target(TORCHOPS_X86_FEATURES))
#define TORCHOPS_END_ISA
#endif

namespace torchops::detail {
inline namespace TORCHOPS_ISA {
using Isa = isa::TORCHOPS_ISA;
}
}  // namespace torchops::detail
