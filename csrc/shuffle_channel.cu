// The plain channel shuffle, for NCHW: a grid-stride loop over the input's elements.
// Without CUDA this file is compiled as C++, through reference/without_cuda.cpp.
#include "reference/reference.h"
#ifdef __CUDACC__
#include "engine/cuda/launch.h"
#endif

namespace torchops::detail::reference {
namespace {

struct Images {
  i64 count, channels, pixels, groups;  // `count` is the number of elements in all images.
};

template <class T>
TORCHOPS_INLINE void shuffle_every(const T* x, T* y, Images images, i64 first, i64 step) {
  const i64 group_size = images.channels / images.groups;
  for (i64 i = first; i < images.count; i += step) {
    const i64 pixel = i % images.pixels;
    const i64 channel = i / images.pixels % group_size;
    const i64 group = i / images.pixels / group_size % images.groups;
    const i64 image = i / images.pixels / images.channels;
    y[(image * images.channels + channel * images.groups + group) * images.pixels + pixel] = x[i];
  }
}

#ifdef __CUDACC__
template <class T>
__global__ void shuffle_kernel(const T* x, T* y, Images images) {
  shuffle_every(x, y, images, i64(blockIdx.x) * blockDim.x + threadIdx.x,
                i64(gridDim.x) * blockDim.x);
}
#endif

}  // namespace

void shuffle_channel([[maybe_unused]] Place place, const void* x, void* y, int element_size,
                     i64 batch, i64 channels, i64 pixels, i64 groups) {
  // A complex128 element moves as two 8-byte halves.
  if (element_size == 16) pixels *= 2, element_size = 8;
  const Images images{batch * channels * pixels, channels, pixels, groups};
  if (images.count == 0) return;
  with_size(element_size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const T* from = static_cast<const T*>(x);
    T* to = static_cast<T*>(y);
#ifdef __CUDACC__
    if (place.on_cuda) {
      constexpr i64 threads = 512, max_blocks = 4096;
      const i64 blocks = min_of(ceil_div(images.count, threads), max_blocks);
      shuffle_kernel<<<blocks, threads, 0, place.stream>>>(from, to, images);
      return cuda::check_launch(cudaGetLastError());
    }
#endif
    shuffle_every(from, to, images, 0, 1);
  });
}

}  // namespace torchops::detail::reference
