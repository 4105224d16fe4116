// Chooses the kernel for a GPU cast. It also holds the general strided and tiled kernels, and the
// search that overflow="raise" runs before the cast.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void cast(const CastRule& rule, const IterSpace& space, Stream stream) {
  if (!rule.has_options() && space.is_flat()) return pair_cast(rule, space, stream);
  if (launch_stepped_cast(rule, space, stream)) return;
  with_general_cast(rule, [&](const auto& functor) {
    using F = std::decay_t<decltype(functor)>;
    plan_launches(space, F::gpu_pack_size, {false, true, true},
                  [&](const ElementwiseLaunch& launch, const IterSpace& part) {
                    const auto launch_specialised =
                        rule.stochastic ? launch_stochastic_cast : launch_specialised_cast;
                    if ((has_sized_functor(rule) || rule.is_copy()) &&
                        launch_specialised(rule, launch, part, stream))
                      return;
                    if (launch.strategy == Strategy::boxed) launch_boxed_cast(rule, launch, stream);
                    else if (launch.strategy == Strategy::tiled)
                      launch_elementwise<Strategy::tiled, GenericTraits>(functor, launch, stream);
                    else
                      launch_elementwise<Strategy::strided, GenericTraits>(functor, launch, stream);
                  });
  });
}

void find_overflow(const CastRule& rule, const IterSpace& space, u64* first, Stream stream) {
  with_compute_type(rule, [&](auto tag) {
    using F = FindOverflow<typename decltype(tag)::type>;
    const F functor(rule, first);
    plan_launches(space, F::gpu_pack_size, {false, false, false},
                  [&](const ElementwiseLaunch& launch, const IterSpace&) {
                    launch_elementwise<Strategy::strided, GenericTraits>(functor, launch, stream);
                  });
  });
}

}  // namespace torchops::detail::cuda
