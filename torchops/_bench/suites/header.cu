// Wraps torchops::transform, CUB and thrust in one C entry point, which header.py loads and times.

#include <thrust/execution_policy.h>
#include <thrust/transform.h>

#include <cstdint>
#include <cub/device/device_transform.cuh>
#include <cuda/std/tuple>
#include <exception>
#include <string>
#include <torchops/transform.cuh>

namespace {

enum Library { kTorchops, kCub, kThrust };
enum Problem { kUnaryFloat, kBinaryFloat, kBinaryDouble, kUnaryByte };

struct Affine {
  template <class T>
  __host__ __device__ T operator()(T x) const {
    return T(2 * x + 1);
  }
};

struct Triad {
  template <class T>
  __host__ __device__ T operator()(T x, T y) const {
    return T(2 * x + y);
  }
};

template <class Op, class T, class... More>
cudaError_t launch(Library library, cudaStream_t stream, std::int64_t count, T* out, const T* x,
                   const More*... more) {
  switch (library) {
    case kTorchops:
      torchops::transform(torchops::Cuda{stream}, x, x + count, more..., out, Op{});
      return cudaSuccess;
    case kCub:
      return cub::DeviceTransform::Transform(::cuda::std::make_tuple(x, more...), out, count, Op{},
                                             stream);
    case kThrust:
      thrust::transform(thrust::cuda::par_nosync.on(stream), x, x + count, more..., out, Op{});
      return cudaSuccess;
  }
  return cudaErrorInvalidValue;
}

cudaError_t solve(Library library, Problem problem, cudaStream_t stream, std::int64_t count,
                  void* out, const void* x, const void* y) {
  using Byte = std::uint8_t;
  switch (problem) {
    case kUnaryFloat:
      return launch<Affine>(library, stream, count, static_cast<float*>(out),
                            static_cast<const float*>(x));
    case kBinaryFloat:
      return launch<Triad>(library, stream, count, static_cast<float*>(out),
                           static_cast<const float*>(x), static_cast<const float*>(y));
    case kBinaryDouble:
      return launch<Triad>(library, stream, count, static_cast<double*>(out),
                           static_cast<const double*>(x), static_cast<const double*>(y));
    case kUnaryByte:
      return launch<Affine>(library, stream, count, static_cast<Byte*>(out),
                            static_cast<const Byte*>(x));
  }
  return cudaErrorInvalidValue;
}

}  // namespace

// Returns null, or why the launch failed.
extern "C" __attribute__((visibility("default"))) const char* run(int library, int problem,
                                                                  cudaStream_t stream,
                                                                  std::int64_t count, void* out,
                                                                  const void* x, const void* y) {
  static thread_local std::string reason;
  try {
    const cudaError_t status = solve(Library(library), Problem(problem), stream, count, out, x, y);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  } catch (const std::exception& error) {
    reason = error.what();
    return reason.c_str();
  }
}
