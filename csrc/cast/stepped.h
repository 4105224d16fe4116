// GPU casts of wide elements with gaps between them. The general kernels give a thread more of
// those, so that each load of a warp spreads over too many lines.
#pragma once

#include "functors.h"
#include "lean_hints.h"

namespace torchops::detail::cuda {

template <class C, int In, int Out>
struct SteppedCast : GeneralCast<C, In, Out, true> {
  static constexpr int gpu_lanes = kSteppedBytes / In;
  using GeneralCast<C, In, Out, true>::GeneralCast;
};

// Calls `emit(functor, hints, launch)` for each strided launch, or returns false for another cast.
template <class Emit>
bool plan_stepped_cast(const CastRule& rule, const Loop& loop, Emit&& emit) {
  const Operand &from = loop.operand[kCastIn], &to = loop.operand[kCastOut];
  const bool narrows_four = from.size == 4 && to.size < 4 && is_sized(rule);
  const bool is_lean = !rule.is_copy() && !rule.stochastic && rule.scaling != Scaling::tensor;
  if (!is_lean || !(narrows_four || from.size == 8) || !is_stepped(loop, from)) return false;

  const auto plan = [&](const auto& functor) {
    using Hints = LayoutHints<Walk::strided, Access::dense, Access::scattered, 4>;
    plan_launches(loop, functor.gpu_lanes, {false, false, false},
                  [&](const Launch& launch, const Loop& part) {
                    if (holds_for<Hints>(launch, part)) emit(functor, Hints{}, launch);
                    else emit(functor, NoHints{}, launch);
                  });
  };
  with_carrier(rule, [&](auto tag) {
    using C = typename decltype(tag)::type;
    if constexpr (sizeof(C) == 8) plan(SteppedCast<C, 8, 0>(rule));
    else if (to.size == 1) plan(SteppedCast<C, 4, 1>(rule));
    else plan(SteppedCast<C, 4, 2>(rule));
  });
  return true;
}

}  // namespace torchops::detail::cuda
