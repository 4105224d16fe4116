// Advances an optimizer's step counts, with a thread for each.
#include "counts.h"
#include "launch.h"

namespace torchops::detail::cuda {
namespace {

// The addresses must fit in the 4 KiB of parameters of an R525 driver.
constexpr size_t kCountsPerLaunch = 480;

struct Counts {
  f64* at[kCountsPerLaunch];
};

__global__ void increment(TORCHOPS_GRID_CONSTANT Counts counts, const f32* skips) {
  if (!skips || *skips == 0) *counts.at[threadIdx.x] += 1;
}

}  // namespace

void increment_counts(const std::vector<f64*>& counts, const f32* skips, Stream stream) {
  for (size_t first = 0; first < counts.size(); first += kCountsPerLaunch) {
    const size_t threads = std::min(kCountsPerLaunch, counts.size() - first);
    Counts some;
    std::copy_n(counts.begin() + first, threads, some.at);
    increment<<<1, threads, 0, stream>>>(some, skips);
    check_launch(cudaPeekAtLastError());
  }
}

}  // namespace torchops::detail::cuda
