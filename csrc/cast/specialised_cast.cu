// GPU kernels for the commonest casts with options: quantisation of dense tensors, slices, and
// layout changes. They know more at compile time, and so take far fewer registers and instructions
// than the general kernels, which reach only 53 to 82% of an H100's copy bandwidth on block scales.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

bool launch_specialised_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                             const IterSpace& space, Stream stream) {
  return with_specialised_traits(rule, launch, space, [&](auto traits) {
    using Traits = decltype(traits);
    const auto launch_with = [&](const auto& functor) {
      launch_elementwise<Traits::strategy, Traits>(functor, launch, stream);
    };
    if (rule.is_copy()) with_copy(rule, launch_with);
    else with_sized_cast<true>(rule, launch_with);
  });
}

}  // namespace torchops::detail::cuda
