// Kernels for stochastic rounding of dense tensors, from two or four bytes to a narrow float.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

bool start_noisy_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream) {
  const Format from = format(rule.from), to = format(rule.to);
  if (from.size == 1 || to.size > 2 || !is_noisy_run(rule, launch, loop)) return false;
  with_dtype(rule.to, [&](auto tag) {
    using To = typename decltype(tag)::type;
    if constexpr (is_narrow_float<To>) {
      if (from.size == 2)
        start_walk<Walk::strided, DenseHints>(NoisyCast<To, 2>(rule), launch, stream);
      else start_walk<Walk::strided, DenseHints>(NoisyCast<To, 4>(rule), launch, stream);
    }
  });
  return true;
}

}  // namespace torchops::detail::cuda
