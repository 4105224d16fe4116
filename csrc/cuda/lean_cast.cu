// Kernels for the commonest casts with options: quantisation of dense tensors, and layout changes.
// Knowing more at compile time, they take far fewer registers and instructions than the general
// ones, which reach only 53 to 82% of an H100's copy bandwidth on block scales.
#include "casts.cuh"

namespace torchops::detail::cuda {
namespace {

struct DenseHints {
  static constexpr int rank = 0, max_rank = 4;
  static constexpr bool ragged = false;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastScale ? Access::repeated : Access::dense;
  }
};

template <Access Out, Access In>
struct TileHints : NoHints {
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastOut ? Out : k == kCastIn ? In : Access::repeated;
  }
};

}  // namespace

bool start_lean_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream) {
  if (rule.stochastic || rule.scale_type != DType::f32 || loop.operand[kCastScale].stride[0] != 0)
    return false;
  constexpr Access dense = Access::dense, adjacent = Access::adjacent, staged = Access::staged;
  const std::pair accesses(access_of(launch, loop, kCastOut), access_of(launch, loop, kCastIn));
  bool started = false;
  with_sized_cast<true>(rule, [&](const auto& functor) {
    using F = std::decay_t<decltype(functor)>;
    const auto run = [&](auto* kernel) { start(kernel, &functor, launch, stream), started = true; };
    if (accesses == std::pair(adjacent, staged)) {
      run(tiled_kernel<F, TileHints<Access::adjacent, Access::staged>>);
    } else if (accesses == std::pair(staged, adjacent)) {
      run(tiled_kernel<F, TileHints<Access::staged, Access::adjacent>>);
    } else if (accesses == std::pair(dense, dense) && !launch.ragged &&
               loop.rank <= DenseHints::max_rank) {
      run(strided_kernel<F, DenseHints>);
    }
  });
  return started;
}

}  // namespace torchops::detail::cuda
