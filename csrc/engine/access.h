// How an operand's elements lie in memory along a pack. The planners classify each operand, so that
// a kernel can be compiled with only the loads and stores that it needs.
#pragma once

#include "../numeric/base.h"

namespace torchops::detail {

enum class Access : u8 {
  unknown,    // The kernel finds out at run time.
  dense,      // The operand is contiguous over the whole launch, not only along a row.
  adjacent,   // The operand is contiguous along dimension 0.
  broadcast,  // The stride along dimension 0 is 0.
  uniform,    // Every stride is 0.
  scattered,  // The stride along dimension 0 is any other.
  staged,     // The operand passes through shared memory.
  aligned,    // It is adjacent, and every pack of every row is aligned for vector instructions.
  swizzled,   // The operand has the layout of swizzle.h.
};

}  // namespace torchops::detail
