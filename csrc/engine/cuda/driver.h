// Launches generated kernels through the driver API; launch.h launches the built-in ones. Generated
// kernels are CUkernel handles, which the runtime's cudaLaunchKernel takes only from CUDA 12.8 on.
#pragma once

#include <cuda.h>

#include "device_info.h"
#include "launch.h"

namespace torchops::detail::cuda {

// Looks a driver function up at run time, so that the extension also loads without a driver.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  check_launch(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr));
  if (!found) throw std::runtime_error("torchops: the NVIDIA driver must support CUDA 12");
  return reinterpret_cast<Function*>(found);
}

struct Grid {
  u32 blocks, shared_bytes = 0;
  dim3 threads = kThreads;
  u32 cluster = 1;
};

// Launches a generated kernel, with `arguments` as for launch_kernel. `device` must be the current
// device.
inline void launch_generated(void* kernel, int device, const Grid& grid, cudaStream_t stream,
                             std::initializer_list<const void*> arguments) {
  static const auto context_of = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto launch = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  static const auto explain = driver_function<decltype(cuGetErrorString)>("cuGetErrorString");
  // A new host thread has no CUDA context until it calls the runtime.
  CUcontext context = nullptr;
  if (context_of(&context) != CUDA_SUCCESS || !context) check_launch(cudaSetDevice(device));
  // A kernel must opt in to over 48 KiB of shared memory, its static arrays included.
  static const auto set = driver_function<decltype(cuKernelSetAttribute)>("cuKernelSetAttribute");
  CUresult status = grid.cluster > 1 && grid.shared_bytes > 32 << 10
                        ? set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kMaxStagedBytes,
                              static_cast<CUkernel>(kernel), device)
                        : CUDA_SUCCESS;
  CUlaunchAttribute cluster{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  cluster.value.clusterDim = {grid.cluster, 1, 1};
  const CUlaunchConfig config{
      grid.blocks,       1,      1,        grid.threads.x,  grid.threads.y, 1,
      grid.shared_bytes, stream, &cluster, grid.cluster > 1};
  if (status == CUDA_SUCCESS) {
    status = launch(&config, static_cast<CUfunction>(kernel), const_cast<void**>(arguments.begin()),
                    nullptr);
  }
  if (status == CUDA_SUCCESS) return;
  const char* message = nullptr;
  explain(status, &message);
  const char* hint =
      device_info(device).has_large_parameters
          ? ""
          : ". A function of very many tensors, slices or constants needs over 4 KiB "
            "of kernel parameters, and so an NVIDIA driver of R530 or later";
  throw std::runtime_error(std::string("torchops: kernel launch failed: ") +
                           (message ? message : "unknown error") + hint);
}

}  // namespace torchops::detail::cuda
