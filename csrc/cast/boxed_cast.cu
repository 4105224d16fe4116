// Casts with any options, on the walk over boxes.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

void start_boxed_cast(const CastRule& rule, const Launch& launch, Stream stream) {
  with_general_cast(rule, [&](const auto& functor) {
    start_walk<Walk::boxed, NoHints>(functor, launch, stream);
  });
}

}  // namespace torchops::detail::cuda
