// The argument of the block-quantisation kernel. `u` is the dimension along which the input is
// adjacent, and `v` the other one of its matrices.
#pragma once

#include "params.h"

namespace torchops::detail::cuda {

constexpr int kThreadTileSide = 8;
constexpr int kMaxAbsMaxSlots = 1024;

// An operand's strides, in bytes. A swizzled one has as `u` that of its rows of tiles.
struct MatrixOperand {
  u64 address;
  i64 u, v, matrix[2];
};

struct BlockQuantParams {
  // The functor's operands. The last are single values, and then perhaps the positions.
  enum { kData, kScale, kInput, kAbsMax, kUniform };

  MatrixOperand data, scale, input, position;
  u64 uniform[2];
  u32 size_u, size_v;
  u32 shift_u, shift_v;  // from an element to its block
  u32 slots, pitch;      // the blocks in a tile; and in one line of them
  Divider cluster_size, tiles_u, tiles_v, matrices;
};

}  // namespace torchops::detail::cuda
