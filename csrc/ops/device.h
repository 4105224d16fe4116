// Allocation, the device guard and the current stream, behind one interface for the CPU and CUDA.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "../cast/cast.h"
#include "../engine/cuda/device_info.h"
#include "tensors.h"

namespace torchops::detail::ops {

#ifdef TORCHOPS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// Allocates as at::empty_strided does, but bypasses the dispatcher, so the tensor is never fake.
Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, ScalarType dtype,
                at::Device device);

// A device guard that also holds the device's current stream.
struct OnDevice {
  explicit OnDevice(at::Device device);

  bool is_capturing() const;
  // Synchronises the stream and returns true. During CUDA graph capture it only returns false.
  bool try_synchronize() const;
  void cast(const CastRule& rule, const IterSpace& space) const;

  c10::OptionalDeviceGuard guard;
  bool is_cuda;
  cuda::Stream stream = nullptr;
};

}  // namespace torchops::detail::ops
