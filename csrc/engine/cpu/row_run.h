// What a CPU kernel of rows is called with.
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cpu {

struct RowRun {
  // For a fold, this is where its terms are added.
  struct Piece {
    u64 address;
    i64 step, stride;  // along a row, and to the next
    i64 ahead = 0;     // from an element to the one that is prefetched
  };

  i64 rows;
  const Piece* pieces;
  const i64* lengths;
  char* kept;  // `kept_bytes` for each value that one phase keeps for another
  i64 kept_bytes;
  bool is_first_part;  // of a row that is cut up; it alone gives the row's own results
  bool in_place, prefetches;
};

using RowKernel = void (*)(const void* functor, const RowRun& run);

}  // namespace torchops::detail::cpu
