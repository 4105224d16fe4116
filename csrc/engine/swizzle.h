// The address arithmetic for scale_layout="swizzled", on both devices. A matrix of scales is stored
// in tiles of 128 rows and 4 columns. Within a tile, the entry (row, column) has the index row % 32
// * 16 + row / 32 * 4 + column.
#pragma once

#include "../numeric/base.h"

namespace torchops::detail::swizzle {

constexpr int kRows = 128, kColumns = 4, kTile = kRows * kColumns;

// Within a tile, each kRun consecutive rows lie at a constant stride of kPitch entries.
constexpr int kRun = 32, kPitch = kTile / kRun;

// Returns the offset of a row in bytes. `step` is the bytes from one entry to the next, and `band`
// the bytes from one row of tiles to the next.
TORCHOPS_INLINE i64 of_row(u64 row, i64 step, i64 band) {
  return row / kRows * band +
         (u32(row) % kRun * kPitch + u32(row) % kRows / kRun * kColumns) * step;
}

// Returns the offset of a column from the start of its row, in entries.
TORCHOPS_INLINE i64 of_column(u64 column) { return column / kColumns * kTile + column % kColumns; }

}  // namespace torchops::detail::swizzle
