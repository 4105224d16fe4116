// Instantiates a GPU kernel for each pair of dtypes, for the commonest cast: dense and without
// options.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void pair_cast(const CastRule& rule, const IterSpace& space, Stream stream) {
  with_pair_cast(rule, [&](auto functor) {
    using F = decltype(functor);
    FlatParams<2> flat{0, 0, 0, {space.operand[kCastOut].address, space.operand[kCastIn].address}};
    const u32 blocks =
        plan_flat(flat, space.size[0], space.operand[kCastOut].size, F::gpu_pack_size);
    launch_kernel(flat_kernel<F>, blocks, 0, stream, {&functor, &flat});
  });
}

}  // namespace torchops::detail::cuda
