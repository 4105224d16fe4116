// The parameters of the block-quantisation kernel (block_quant.cuh). Of a matrix's two dimensions,
// `u` is the one along which the input is contiguous, and `v` is the other.
#pragma once

#include "params.h"

namespace torchops::detail::cuda {

constexpr int kThreadTileSide = 8;
constexpr int kMaxAbsMaxSlots = 1024;

// An operand's address and byte strides; `matrix` leads from one matrix to the next. For swizzled
// scales, `u` is the stride from one row of tiles to the next.
struct MatrixOperand {
  u64 address;
  i64 u, v, matrix[2];
};

struct BlockQuantParams {
  // These index the functor's operands. From kUniform on they are single values, and then perhaps
  // the positions.
  enum { kData, kScale, kInput, kAbsMax, kUniform };

  MatrixOperand data, scale, input, position;
  u64 uniform[2];
  u32 size_u, size_v;
  // An element's index, shifted right by these, is the index of its quantisation block.
  u32 shift_u, shift_v;
  // A tile has `slots` quantisation blocks, in lines of `pitch`.
  u32 slots, pitch;
  Divider cluster_size, tiles_u, tiles_v, matrices;
};

}  // namespace torchops::detail::cuda
