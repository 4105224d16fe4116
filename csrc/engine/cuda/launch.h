// Launches built-in kernels through the runtime API, and turns CUDA errors into exceptions.
// driver.h launches the generated kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "elementwise_plan.h"

namespace torchops::detail::cuda {

inline void check_launch(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, so that the next launch does not report it again.
  std::string message =
      std::string("torchops: kernel launch failed: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        ". The code was not built for this GPU. With a CUDA toolkit that knows the GPU installed, "
        "importing torchops builds it; `python -m torchops info` says what was built";
  }
  throw std::runtime_error(message);
}

// `arguments` point to the kernel's arguments; any that it does not declare are ignored.
template <class Kernel>
void launch_kernel(Kernel* kernel, dim3 blocks, u32 shared_bytes, cudaStream_t stream,
                   std::initializer_list<const void*> arguments) {
  check_launch(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, kThreads,
                                const_cast<void**>(arguments.begin()), shared_bytes, stream));
}

}  // namespace torchops::detail::cuda
