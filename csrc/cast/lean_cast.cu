// Kernels for the commonest casts with options: quantisation of dense tensors, and layout changes.
// Knowing more at compile time, they take far fewer registers and instructions than the general
// ones, which reach only 53 to 82% of an H100's copy bandwidth on block scales.
#include "cuda_kernels.cuh"
#include "lean_hints.h"

namespace torchops::detail::cuda {

bool start_lean_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream) {
  return with_lean_hints(rule, launch, loop, [&](auto hints) {
    with_sized_cast<true>(rule, [&](const auto& functor) {
      using F = std::decay_t<decltype(functor)>;
      using Hints = decltype(hints);
      if constexpr (Hints::walk == Walk::tiled)
        start(tiled_kernel<F, Hints>, &functor, launch, stream);
      else start(strided_kernel<F, Hints>, &functor, launch, stream);
    });
  });
}

}  // namespace torchops::detail::cuda
