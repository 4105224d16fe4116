// Implements device.h, for builds with and without CUDA.
#include "device.h"

#include <ATen/EmptyTensor.h>

#ifdef TORCHOPS_CUDA
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchops::detail::ops {

constexpr const char* kBuiltWithoutCuda =
    "torchops was built without CUDA; `python -m torchops info` says why";

Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, ScalarType dtype,
                at::Device device) {
#ifdef TORCHOPS_CUDA
  // empty_strided_cuda sets the device and restores it, which takes a third of its time.
  if (device.is_cuda() && device.index() == c10::cuda::current_device()) {
    return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(at::kCUDA),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
  }
  if (device.is_cuda()) return at::detail::empty_strided_cuda(sizes, strides, dtype, device);
#endif
  TORCH_CHECK(device.is_cpu(), kBuiltWithoutCuda);
  return at::detail::empty_strided_cpu(sizes, strides, dtype);
}

OnDevice::OnDevice(at::Device device) : is_cuda(device.is_cuda()) {
#ifdef TORCHOPS_CUDA
  if (!is_cuda) return;
  guard.reset_device(device);
  stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
#else
  TORCH_CHECK(!is_cuda, kBuiltWithoutCuda);
#endif
}

bool OnDevice::is_capturing() const {
#ifdef TORCHOPS_CUDA
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // The default stream cannot be captured.
  if (stream != nullptr) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

bool OnDevice::try_synchronize() const {
  if (is_capturing()) return false;
#ifdef TORCHOPS_CUDA
  if (is_cuda) C10_CUDA_CHECK(cudaStreamSynchronize(stream));
#endif
  return true;
}

void OnDevice::cast(const CastRule& rule, const IterSpace& space) const {
  if constexpr (kHasCuda) {
    if (is_cuda) return cuda::cast(rule, space, stream);
  }
  cpu::cast(rule, space);
}

}  // namespace torchops::detail::ops
