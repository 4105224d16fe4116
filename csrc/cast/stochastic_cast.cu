// GPU kernels that round dense tensors of 2- or 4-byte elements stochastically to a 16- or 8-bit
// float.
#include "cuda_kernels.cuh"

namespace torchops::detail::cuda {

bool launch_stochastic_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                            const IterSpace& space, Stream stream) {
  const Format from = format(rule.from), to = format(rule.to);
  if (from.size == 1 || to.size > 2 || !is_dense_stochastic(rule, launch, space)) return false;
  with_dtype(rule.to, [&](auto tag) {
    using To = typename decltype(tag)::type;
    if constexpr (is_narrow_float<To>) {
      if (from.size == 2)
        launch_elementwise<Strategy::strided, DenseTraits>(StochasticCast<To, 2>(rule), launch,
                                                           stream);
      else
        launch_elementwise<Strategy::strided, DenseTraits>(StochasticCast<To, 4>(rule), launch,
                                                           stream);
    }
  });
  return true;
}

}  // namespace torchops::detail::cuda
