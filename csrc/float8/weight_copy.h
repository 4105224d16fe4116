// Declares the kernel that keeps the float8 copy of a frozen weight up to date.
#pragma once

#include "../numeric/dtype.h"

namespace torchops::detail::cuda {

// All arrays are dense. The weight's rows are aligned to 16 bytes.
struct WeightCopy {
  const void* weight;
  DType dtype;
  i64 rows, width;
  // These have an entry for each element, for each row and for each row.
  void* data;
  f32* scales;
  u64* checksums;
};

// Quantises those rows again whose checksum has changed, and writes nothing for the others.
void refresh(const WeightCopy& copy, Stream stream);

}  // namespace torchops::detail::cuda
