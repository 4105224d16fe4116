// The arguments of a CPU row kernel: a run of rows that lie a fixed distance apart.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

struct RowRun {
  // A segment locates one operand in the first row. For a cross-row reduction, `address` is the
  // buffer to which its terms are added.
  struct Segment {
    u64 address;
    i64 step, stride;           // These are the bytes to the next column and to the next row.
    i64 prefetch_distance = 0;  // A load prefetches this many bytes ahead.
  };

  i64 rows;
  const Segment* segments;
  const i64* lengths;  // Each loop has this many columns.
  // This buffer has `cached_bytes` for each value that one phase caches for a later one.
  char* cached;
  i64 cached_bytes;
  // If a row is cut into parts, only the first part stores or reduces the per-row values.
  bool is_first_part;
  bool in_place, prefetches;
};

using RowKernel = void (*)(const void* functor, const RowRun& run);

}  // namespace torchops::detail::cpu
