// Casts with options or in any layout, and the search that overflow="raise" runs first.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void cast(const CastRule& rule, const Loop& loop, Stream stream) {
  if (!rule.has_options() && loop.is_flat()) return pair_cast(rule, loop, stream);
  if (start_stepped_cast(rule, loop, stream)) return;
  with_general_cast(rule, [&](const auto& functor) {
    using F = std::decay_t<decltype(functor)>;
    plan_launches(
        loop, F::gpu_lanes, {false, true, true}, [&](const Launch& launch, const Loop& part) {
          const auto start_leaner = rule.stochastic ? start_noisy_cast : start_lean_cast;
          if ((is_sized(rule) || rule.is_copy()) && start_leaner(rule, launch, part, stream))
            return;
          if (launch.walk == Walk::boxed) start_boxed_cast(rule, launch, stream);
          else if (launch.walk == Walk::tiled)
            start_walk<Walk::tiled, NoHints>(functor, launch, stream);
          else start_walk<Walk::strided, NoHints>(functor, launch, stream);
        });
  });
}

void find_overflow(const CastRule& rule, const Loop& loop, u64* first, Stream stream) {
  with_carrier(rule, [&](auto tag) {
    using F = FindOverflow<typename decltype(tag)::type>;
    const F functor(rule, first);
    plan_launches(loop, F::gpu_lanes, {false, false, false},
                  [&](const Launch& launch, const Loop&) {
                    start_walk<Walk::strided, NoHints>(functor, launch, stream);
                  });
  });
}

}  // namespace torchops::detail::cuda
