// The argument of the walk over blocks. `u` is the dimension along which the input is adjacent,
// and `v` the other one of its matrices.
#pragma once

#include "geometry.h"

namespace torchops::detail::cuda {

constexpr int kSquareSide = 8;
constexpr int kMostBlockSlots = 1024;

// An operand's strides, in bytes. A swizzled one has as `u` that of its rows of tiles.
struct Plane {
  u64 address;
  i64 u, v, matrix[2];
};

struct Blocks {
  // The functor's operands. The last are single values, and then perhaps the positions.
  enum { kData, kScale, kInput, kLargest, kUniform };

  Plane data, scale, input, position;
  u64 uniform[2];
  u32 size_u, size_v;
  u32 shift_u, shift_v;  // from an element to its block
  u32 slots, pitch;      // the blocks in a tile; and in one line of them
  Divider parts, tiles_u, tiles_v, matrices;
};

}  // namespace torchops::detail::cuda
