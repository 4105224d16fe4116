// A kernel for each pair of dtypes, for the commonest cast: dense, without options.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void pair_cast(const CastRule& rule, const Loop& loop, Stream stream) {
  with_pair_cast(rule, [&](auto functor) {
    using F = decltype(functor);
    Flat<2> flat{0, 0, 0, {loop.operand[kCastOut].address, loop.operand[kCastIn].address}};
    const u32 blocks = plan_flat(flat, loop.size[0], loop.operand[kCastOut].size, F::gpu_lanes);
    start(flat_kernel<F>, blocks, 0, stream, {&functor, &flat});
  });
}

}  // namespace torchops::detail::cuda
