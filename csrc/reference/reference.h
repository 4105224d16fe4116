// Declares the plain, untuned kernels behind torchops.reference. They run on the CPU unless
// `on_cuda` is set.
#pragma once

#include "../numeric/dtype.h"

namespace torchops::detail::reference {

struct Place {
  bool on_cuda;
  cuda::Stream stream;
};

void cast(Place place, const i64* x, i32* y, i64 count);
void cast(Place place, const i32* x, i64* y, i64 count);
void convert_halfs(Place place, const f16* x, void* y, DType to, i64 count);
void shuffle_channel(Place place, const void* x, void* y, int element_size, i64 images,
                     i64 channels, i64 pixels, i64 groups);

}  // namespace torchops::detail::reference
