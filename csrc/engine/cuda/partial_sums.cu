// Compiles and launches the final-reduction kernel of partial_sums.cuh. One launch takes several
// reductions, one for each blockIdx.y.
#include "launch.h"
#include "partial_sums.cuh"
#include "thread_group.cuh"

namespace torchops::detail::cuda {
namespace {

constexpr size_t kReductionsPerLaunch = 4;
using Jobs = Pack<FinalReduction, kReductionsPerLaunch>;

__global__ void __launch_bounds__(kFinalReductionThreads)
    add_partial_sums(TORCHOPS_GRID_CONSTANT Jobs jobs) {
  run_final_reduction<ThreadGroup>(jobs[blockIdx.y]);
}

}  // namespace

void launch_final_reductions(const std::vector<PartialSums>& reductions, Stream stream) {
  for (size_t first = 0; first < reductions.size(); first += kReductionsPerLaunch) {
    Jobs jobs;
    dim3 blocks(1, std::min(kReductionsPerLaunch, reductions.size() - first));
    for (u32 j = 0; j < blocks.y; ++j) {
      jobs[j] = FinalReduction::of(reductions[first + j]);
      blocks.x = std::max(blocks.x, jobs[j].blocks);
    }
    add_partial_sums<<<blocks, kFinalReductionThreads, 0, stream>>>(jobs);
    check_launch(cudaPeekAtLastError());
  }
}

}  // namespace torchops::detail::cuda
