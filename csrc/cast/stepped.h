// Plans GPU casts of a slice with a step, such as x[::2], whose elements have 4 or 8 bytes. The
// general kernels give a thread more of those elements, which spreads each load of a warp over too
// many cache lines.
#pragma once

#include "functors.h"
#include "specialised_traits.h"

namespace torchops::detail::cuda {

// This is the specialised GeneralCast with a smaller pack.
template <class C, int In, int Out>
struct SteppedCast : GeneralCast<C, In, Out, true> {
  static constexpr int gpu_pack_size = kSteppedBytes / In;
  using GeneralCast<C, In, Out, true>::GeneralCast;
};

// Calls `emit(functor, traits, launch)` for each strided launch. Returns false, having done
// nothing, if the cast is not of this kind.
template <class Emit>
bool plan_stepped_cast(const CastRule& rule, const IterSpace& space, Emit&& emit) {
  const Operand &from = space.operand[kCastIn], &to = space.operand[kCastOut];
  const bool narrows_four = from.size == 4 && to.size < 4 && has_sized_functor(rule);
  const bool is_specialised =
      !rule.is_copy() && !rule.stochastic && rule.scaling != Scaling::tensor;
  if (!is_specialised || !(narrows_four || from.size == 8) || !is_stepped(space, from))
    return false;

  const auto plan = [&](const auto& functor) {
    using Traits = LayoutTraits<Strategy::strided, Access::dense, Access::scattered, 4>;
    plan_launches(space, functor.gpu_pack_size, {false, false, false},
                  [&](const ElementwiseLaunch& launch, const IterSpace& part) {
                    if (traits_match<Traits>(launch, part)) emit(functor, Traits{}, launch);
                    else emit(functor, GenericTraits{}, launch);
                  });
  };
  with_compute_type(rule, [&](auto tag) {
    using C = typename decltype(tag)::type;
    if constexpr (sizeof(C) == 8) plan(SteppedCast<C, 8, 0>(rule));
    else if (to.size == 1) plan(SteppedCast<C, 4, 1>(rule));
    else plan(SteppedCast<C, 4, 2>(rule));
  });
  return true;
}

}  // namespace torchops::detail::cuda
