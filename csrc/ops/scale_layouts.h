// The memory layouts of a quantised tensor's scales: row-major, column-major and swizzled.
#pragma once

#include "../engine/swizzle.h"
#include "layout.h"

namespace torchops::detail::ops {

// Divides a SymInt, rounding up.
inline c10::SymInt sym_ceil_div(const c10::SymInt& size, int64_t each) {
  return (size + (each - 1)) / each;
}

// Returns a row-major layout or, with `by_columns`, one whose last two dimensions are column-major.
inline Layout dense_layout(at::SymIntArrayRef sizes, bool by_columns = false) {
  Layout made;
  made.sizes = sizes;
  made.strides.resize(made.rank());
  c10::SymInt stride = 1;
  for (int back = 0; back < made.rank(); ++back) {
    const int d = made.rank() - 1 - (by_columns && back < 2 ? 1 - back : back);
    made.strides[d] = stride;
    stride *= made.sizes[d].max(1);
  }
  return made;
}

// Returns the 1-d layout that holds a matrix of scales once it is padded to whole swizzle tiles.
inline Layout swizzled_layout(at::SymIntArrayRef sizes) {
  using namespace swizzle;
  return dense_layout(sym_ceil_div(sizes[0], kRows) * sym_ceil_div(sizes[1], kColumns) * kTile);
}

// Returns the number of entries from one row of swizzle tiles to the next.
inline i64 swizzled_band(i64 columns) {
  return ceil_div<i64>(columns, swizzle::kColumns) * swizzle::kTile;
}

// Zeroes swizzled scales if they have padding. Call it before a kernel writes the `entries` that
// are not padding.
inline void clear_padding(const Tensor& swizzled, i64 entries) {
  if (entries != swizzled.numel()) swizzled.view(at::kByte).zero_();
}

}  // namespace torchops::detail::ops
