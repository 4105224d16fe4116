#include "cuda_kernels.cuh"
#include "stepped.h"

namespace torchops::detail::cuda {

bool start_stepped_cast(const CastRule& rule, const Loop& loop, Stream stream) {
  return plan_stepped_cast(rule, loop, [&](const auto& functor, auto hints, const Launch& launch) {
    start_walk<Walk::strided, decltype(hints)>(functor, launch, stream);
  });
}

}  // namespace torchops::detail::cuda
