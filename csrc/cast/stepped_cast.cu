// Instantiates the GPU kernels for the casts that stepped.h plans.
#include "cuda_kernels.cuh"
#include "stepped.h"

namespace torchops::detail::cuda {

bool launch_stepped_cast(const CastRule& rule, const IterSpace& space, Stream stream) {
  return plan_stepped_cast(
      rule, space, [&](const auto& functor, auto traits, const ElementwiseLaunch& launch) {
        launch_elementwise<Strategy::strided, decltype(traits)>(functor, launch, stream);
      });
}

}  // namespace torchops::detail::cuda
