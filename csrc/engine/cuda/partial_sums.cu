#include "launch.h"
#include "partial_sums.cuh"
#include "team.cuh"

namespace torchops::detail::cuda {
namespace {

constexpr size_t kFoldsInLaunch = 4;
using Jobs = Pack<Summing, kFoldsInLaunch>;

__global__ void __launch_bounds__(kSummingThreads) add_partial_sums(TORCHOPS_ARGUMENT Jobs jobs) {
  summing_step<Team>(jobs[blockIdx.y]);
}

}  // namespace

void add_up(const std::vector<PartialSums>& folds, Stream stream) {
  for (size_t first = 0; first < folds.size(); first += kFoldsInLaunch) {
    Jobs jobs;
    dim3 blocks(1, std::min(kFoldsInLaunch, folds.size() - first));
    for (u32 j = 0; j < blocks.y; ++j) {
      jobs[j] = Summing::of(folds[first + j]);
      blocks.x = std::max(blocks.x, jobs[j].blocks);
    }
    add_partial_sums<<<blocks, kSummingThreads, 0, stream>>>(jobs);
    check_launch(cudaPeekAtLastError());
  }
}

}  // namespace torchops::detail::cuda
