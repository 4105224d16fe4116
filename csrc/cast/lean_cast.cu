// Kernels for the commonest casts with options: quantisation of dense tensors, slices, and layout
// changes. Knowing more at compile time, they take far fewer registers and instructions than the
// general ones, which reach only 53 to 82% of an H100's copy bandwidth on block scales.
#include "cuda_kernels.cuh"
#include "lean_hints.h"

namespace torchops::detail::cuda {

template <int Out>
struct SteppedCast : GeneralCast<f32, 4, Out, true> {
  static constexpr int gpu_lanes = kSteppedLanes;
  using GeneralCast<f32, 4, Out, true>::GeneralCast;
};

bool start_stepped_cast(const CastRule& rule, const Loop& loop, Stream stream) {
  const Operand &from = loop.operand[kCastIn], &to = loop.operand[kCastOut];
  const bool is_lean = is_sized(rule) && !rule.stochastic && rule.scaling != Scaling::tensor;
  if (!is_lean || from.size != 4 || to.size >= 4 || !is_stepped(loop, from)) return false;
  plan_launches(loop, kSteppedLanes, {false, false, false}, [&](const Launch& launch, const Loop&) {
    if (to.size == 1) start_walk<Walk::strided, NoHints>(SteppedCast<1>(rule), launch, stream);
    else start_walk<Walk::strided, NoHints>(SteppedCast<2>(rule), launch, stream);
  });
  return true;
}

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
