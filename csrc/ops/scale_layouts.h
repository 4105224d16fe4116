// The layouts of a quantised tensor's scales.
#pragma once

#include "../engine/swizzle.h"
#include "layout.h"

namespace torchops::detail::ops {

inline c10::SymInt count_of(const c10::SymInt& size, int64_t each) {
  return (size + (each - 1)) / each;
}

// Row-major, or with `by_columns` column-major within each matrix.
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

// Of a matrix.
inline Layout swizzled_layout(at::SymIntArrayRef sizes) {
  using namespace swizzle;
  return dense_layout(count_of(sizes[0], kRows) * count_of(sizes[1], kColumns) * kTile);
}

// The entries from one row of tiles to the next.
inline i64 swizzled_band(i64 columns) {
  return ceil_div<i64>(columns, swizzle::kColumns) * swizzle::kTile;
}

// Before a kernel writes that many entries of it.
inline void clear_padding(const Tensor& swizzled, i64 entries) {
  if (entries != swizzled.numel()) swizzled.view(at::kByte).zero_();
}

}  // namespace torchops::detail::ops
