// What a CPU kernel of rows is called with.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

struct RowRun {
  // For a cross-row reduction, this is where its terms are added.
  struct Segment {
    u64 address;
    i64 step, stride;           // along a row, and to the next
    i64 prefetch_distance = 0;  // from an element to the one that is prefetched
  };

  i64 rows;
  const Segment* segments;
  const i64* lengths;
  char* cached;  // `cached_bytes` for each value that one phase keeps for another
  i64 cached_bytes;
  bool is_first_part;  // of a row that is cut up; it alone gives the row's own results
  bool in_place, prefetches;
};

using RowKernel = void (*)(const void* functor, const RowRun& run);

}  // namespace torchops::detail::cpu
