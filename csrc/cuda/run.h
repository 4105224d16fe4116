// Runs planned launches.
#pragma once

#include "launch.h"
#include "plan.h"

namespace torchops::detail::cuda {

template <class Kernel>
void start(Kernel* kernel, const void* functor, const Launch& launch, cudaStream_t stream) {
  const void* geometry =
      launch.walk == Walk::flat ? static_cast<const void*>(&launch.flat) : &launch.nest;
  start(kernel, launch.blocks, launch.shared_bytes, stream, {functor, geometry, &launch.tiling});
}

}  // namespace torchops::detail::cuda
