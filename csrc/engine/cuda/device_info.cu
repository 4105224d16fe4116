// Queries the CUDA runtime for a GPU's DeviceInfo (device_info.h), and caches the answer.
#include <map>
#include <mutex>

#include "device_info.h"
#include "launch.h"

namespace torchops::detail::cuda {
namespace {

// The occupancy query needs a kernel. This one is never launched.
__global__ void cluster_probe() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_launch(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

// A block of a row kernel can take all the registers of an SM. The probe takes all the shared
// memory instead, so that each of its blocks also needs an SM to itself.
int query_max_cluster_size(int device) {
  if (!attribute(cudaDevAttrClusterLaunch, device)) return 1;
  cudaLaunchConfig_t config{};
  config.gridDim = kMaxClusterSize, config.blockDim = kMaxGroupThreads;
  config.dynamicSmemBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  check_launch(cudaFuncSetAttribute(cluster_probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    int(config.dynamicSmemBytes)));
  int allowed = 0, size = kMaxClusterSize;
  check_launch(cudaOccupancyMaxPotentialClusterSize(&allowed, cluster_probe, &config));
  while (size > std::max(allowed, 1)) size /= 2;
  return size;
}

}  // namespace

DeviceInfo& device_info(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  int driver = 0;
  check_launch(cudaDriverGetVersion(&driver));
  const DeviceInfo made{attribute(cudaDevAttrMultiProcessorCount, device),
                        query_max_cluster_size(device), driver >= 12010};
  return known[device] = made;
}

}  // namespace torchops::detail::cuda
