// Allocating on a device, and starting work there.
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

// A real tensor, without the trip through the dispatcher.
Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, ScalarType dtype,
                at::Device device);

// Makes a device current, and knows its current stream.
struct OnDevice {
  explicit OnDevice(at::Device device);

  bool is_capturing() const;
  // Waits for the stream. Returns false, and does not, while that is being captured.
  bool finish() const;
  void cast(const CastRule& rule, const IterSpace& space) const;

  c10::OptionalDeviceGuard guard;
  bool is_cuda;
  cuda::Stream stream = nullptr;
};

}  // namespace torchops::detail::ops
