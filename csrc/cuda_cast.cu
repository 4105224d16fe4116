// The plain cast between int64 and int32: one thread for each element.
// Without CUDA this file is compiled as C++, through reference/without_cuda.cpp.
#include "numeric/scalar.h"
#include "reference/reference.h"
#ifdef __CUDACC__
#include "engine/cuda/launch.h"
#endif

namespace torchops::detail::reference {
namespace {

#ifdef __CUDACC__
template <class To, class From>
__global__ void cast_kernel(const From* x, To* y, i64 count) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = convert<To>(x[i]);
}
#endif

template <class To, class From>
void cast_elements([[maybe_unused]] Place place, const From* x, To* y, i64 count) {
  if (count == 0) return;
#ifdef __CUDACC__
  if (place.on_cuda) {
    constexpr i64 threads = 256;
    cast_kernel<<<ceil_div(count, threads), threads, 0, place.stream>>>(x, y, count);
    return cuda::check_launch(cudaGetLastError());
  }
#endif
  for (i64 i = 0; i < count; ++i) y[i] = convert<To>(x[i]);
}

}  // namespace

void cast(Place place, const i64* x, i32* y, i64 count) { cast_elements(place, x, y, count); }

void cast(Place place, const i32* x, i64* y, i64 count) { cast_elements(place, x, y, count); }

}  // namespace torchops::detail::reference
