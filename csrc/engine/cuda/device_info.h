// What the planners must know of a GPU and its driver. It is plain data, so that plans can be made
// and tested without a GPU.
#pragma once

#include "params.h"

namespace torchops::detail::cuda {

struct DeviceInfo {
  int sm_count;
  // The largest cluster has this many blocks, a power of two up to kMaxClusterSize. It is 1 before
  // compute capability 9.0, and can be below 8 on a small GPU or a MIG instance.
  int max_cluster_size;
  // A kernel may have over 4 KiB of parameters only with a driver for CUDA 12.1 (R530) or later.
  bool has_large_parameters = true;

  int batch_bytes() const { return has_large_parameters ? kBatchBytes : kSmallBatchBytes; }
  int row_batch_bytes() const { return has_large_parameters ? kRowBatchBytes : kSmallBatchBytes; }
};

// The driver is asked once for each device, which must then be the current one. Tests overwrite the
// answer, to run the plans of older GPUs on a new one.
DeviceInfo& device_info(int device);

}  // namespace torchops::detail::cuda
