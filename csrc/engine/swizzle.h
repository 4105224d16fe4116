// Where a matrix's entry lies under scale_layout="swizzled": in tiles of 128 rows and 4 columns.
#pragma once

#include "../numeric/base.h"

namespace torchops::detail::swizzle {

constexpr int kRows = 128, kColumns = 4, kTile = kRows * kColumns;

// So many rows in a tile lie evenly, this many entries apart.
constexpr int kRun = 32, kPitch = kTile / kRun;

// In bytes. `step` leads to the next entry, and `band` to the next row of tiles.
TORCHOPS_INLINE i64 of_row(u64 row, i64 step, i64 band) {
  return row / kRows * band +
         (u32(row) % kRun * kPitch + u32(row) % kRows / kRun * kColumns) * step;
}

// In entries.
TORCHOPS_INLINE i64 of_column(u64 column) { return column / kColumns * kTile + column % kColumns; }

}  // namespace torchops::detail::swizzle
