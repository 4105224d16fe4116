// Runs planned launches.
#pragma once

#include "launch.h"
#include "plan.h"

namespace torchops::detail::cuda {

template <class Kernel>
void start(Kernel* kernel, const void* functor, const Launch& launch, cudaStream_t stream) {
  start(kernel, launch.blocks, launch.shared_bytes, stream,
        {functor, launch.geometry(), &launch.tiling});
}

}  // namespace torchops::detail::cuda
