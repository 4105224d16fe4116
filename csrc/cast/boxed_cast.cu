// Instantiates the boxed kernel for GPU casts with any options.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void launch_boxed_cast(const CastRule& rule, const ElementwiseLaunch& launch, Stream stream) {
  with_general_cast(rule, [&](const auto& functor) {
    launch_elementwise<Strategy::boxed, GenericTraits>(functor, launch, stream);
  });
}

}  // namespace torchops::detail::cuda
