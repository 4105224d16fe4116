// The plain conversion of float16 to any dtype, by way of float: a grid-stride loop.
// Without CUDA this file is compiled as C++, through reference/without_cuda.cpp.
#include "numeric/scalar.h"
#include "reference/reference.h"
#ifdef __CUDACC__
#include "engine/cuda/launch.h"
#endif

namespace torchops::detail::reference {
namespace {

template <class To>
TORCHOPS_INLINE void convert_every(const f16* x, To* y, i64 count, i64 first, i64 step) {
  for (i64 i = first; i < count; i += step) y[i] = convert<To>(widen(x[i]));
}

#ifdef __CUDACC__
template <class To>
__global__ void convert_halfs_kernel(const f16* x, To* y, i64 count) {
  convert_every(x, y, count, i64(blockIdx.x) * blockDim.x + threadIdx.x,
                i64(gridDim.x) * blockDim.x);
}
#endif

}  // namespace

void convert_halfs([[maybe_unused]] Place place, const f16* x, void* y, DType to, i64 count) {
  if (count == 0) return;
  with_dtype(to, [&](auto tag) {
    auto* typed = static_cast<typename decltype(tag)::type*>(y);
#ifdef __CUDACC__
    if (place.on_cuda) {
      constexpr i64 threads = 512, max_blocks = 4096;
      const i64 blocks = min_of(ceil_div(count, threads), max_blocks);
      convert_halfs_kernel<<<blocks, threads, 0, place.stream>>>(x, typed, count);
      return cuda::check_launch(cudaGetLastError());
    }
#endif
    convert_every(x, typed, count, 0, 1);
  });
}

}  // namespace torchops::detail::reference
