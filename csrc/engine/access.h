// How an operand lies along a pack.
#pragma once

#include "../numeric/base.h"

namespace torchops::detail {

enum class Access : u8 {
  unknown,
  dense,  // adjacent through the whole strided kernel, not only along a row
  adjacent,
  broadcast,  // stride 0 along dimension 0
  uniform,    // every stride 0
  scattered,
  staged,
  aligned,   // adjacent, and every pack of every row starts where one instruction can move it
  swizzled,  // see swizzle.h
};

}  // namespace torchops::detail
