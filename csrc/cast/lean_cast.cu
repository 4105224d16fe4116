// Kernels for the commonest casts with options: quantisation of dense tensors, slices, and layout
// changes. Knowing more at compile time, they take far fewer registers and instructions than the
// general ones, which reach only 53 to 82% of an H100's copy bandwidth on block scales.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

bool start_lean_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream) {
  return with_lean_hints(rule, launch, loop, [&](auto hints) {
    using Hints = decltype(hints);
    const auto start_with = [&](const auto& functor) {
      start_walk<Hints::walk, Hints>(functor, launch, stream);
    };
    if (rule.is_copy()) with_copy(rule, start_with);
    else with_sized_cast<true>(rule, start_with);
  });
}

}  // namespace torchops::detail::cuda
