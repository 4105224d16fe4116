// Compiles and launches the final-reduction kernel of partial_sums.cuh. One launch takes several
// reductions, one for each blockIdx.y.
#include "launch.h"
#include "partial_sums.cuh"
#include "thread_group.cuh"

namespace torchops::detail::cuda {
namespace {

template <int MaxRank, int Count>
__global__ void __launch_bounds__(kFinalReductionThreads)
    add_partial_sums(TORCHOPS_GRID_CONSTANT Pack<FinalReduction<MaxRank>, Count> jobs) {
  run_final_reduction<ThreadGroup>(jobs[blockIdx.y]);
}

// A launch takes `Count` reductions, which must fit in the 4 KiB of parameters of an R525 driver.
template <int MaxRank, int Count>
void launch_in_groups(const std::vector<PartialSums>& reductions, Stream stream) {
  for (size_t first = 0; first < reductions.size(); first += Count) {
    Pack<FinalReduction<MaxRank>, Count> jobs;
    static_assert(sizeof(jobs) <= 4096);
    dim3 blocks(1, std::min<size_t>(Count, reductions.size() - first));
    for (u32 j = 0; j < blocks.y; ++j) {
      jobs[j] = FinalReduction<MaxRank>::of(reductions[first + j]);
      blocks.x = std::max(blocks.x, jobs[j].blocks);
    }
    add_partial_sums<<<blocks, kFinalReductionThreads, 0, stream>>>(jobs);
    check_launch(cudaPeekAtLastError());
  }
}

}  // namespace

void launch_final_reductions(const std::vector<PartialSums>& reductions, Stream stream) {
  // transform_many has a reduction for each item, and few of those keep several dimensions.
  const auto is_flat = [](const PartialSums& sums) { return sums.rank <= 1; };
  if (reductions.size() > 4 && std::all_of(reductions.begin(), reductions.end(), is_flat))
    launch_in_groups<1, 32>(reductions, stream);
  else launch_in_groups<kMaxRank, 4>(reductions, stream);
}

}  // namespace torchops::detail::cuda
