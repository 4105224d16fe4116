// What the leaner kernels of the commonest casts with options know of a loop when compiled.
#pragma once

#include "../engine/cuda/plan.h"
#include "rule.h"

namespace torchops::detail::cuda {

struct DenseHints {
  static constexpr Walk walk = Walk::strided;
  static constexpr int rank = 0, max_rank = 4;
  static constexpr bool ragged = false;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastScale ? Access::repeated : Access::dense;
  }
};

template <Walk OfWalk, Access Out, Access In, int MaxRank = kLaunchRank>
struct LayoutHints : NoHints {
  static constexpr Walk walk = OfWalk;
  static constexpr int max_rank = MaxRank;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastOut     ? Out
           : k == kCastIn    ? In
           : k == kCastScale ? Access::repeated
                             : Access::uniform;
  }
};

// Whether the rule has functors for its two element sizes.
inline bool is_sized(const CastRule& rule) {
  const DType scale = rule.scale_type;
  const bool common_scale = scale == DType::f32 || scale == DType::f16 || scale == DType::bf16;
  return rule.carrier_type() == DType::f32 && common_scale && !rule.is_copy();
}

// Whether each pack of the launch has one scale, and that a float32.
inline bool has_lean_scale(const CastRule& rule, const Launch& launch, const Loop& loop) {
  const Access scale = access_of(launch, loop, kCastScale);
  const bool spans_rows = launch.walk == Walk::strided && launch.ragged;
  return rule.scale_type == DType::f32 &&
         (scale == Access::uniform || (scale == Access::repeated && !spans_rows));
}

// Whether the launch's output, input and rank are as the hints say.
template <class Hints>
bool holds_for(const Launch& launch, const Loop& loop) {
  return launch.walk == Hints::walk && launch.nest.rank <= Hints::max_rank &&
         (Hints::ragged || !launch.ragged) &&
         access_of(launch, loop, kCastOut) == Hints::access(kCastOut) &&
         access_of(launch, loop, kCastIn) == Hints::access(kCastIn);
}

// Whether the launch is dense, also in its positions, and no pack's positions cross 2^32.
inline bool is_noisy_run(const CastRule& rule, const Launch& launch, const Loop& loop) {
  const u32 first = loop.operand[kCastPosition].address;
  return holds_for<DenseHints>(launch, loop) && has_lean_scale(rule, launch, loop) &&
         access_of(launch, loop, kCastPosition) == Access::dense &&
         (first % launch.lanes == 0 || first + loop.elements() <= 1ll << 32);
}

// Calls `visit(Hints{})` and returns true, if some hints hold for the launch.
template <class Visit>
bool with_lean_hints(const CastRule& rule, const Launch& launch, const Loop& loop, Visit visit) {
  const auto try_with = [&](auto hints) {
    return holds_for<decltype(hints)>(launch, loop) && (visit(hints), true);
  };
  return !rule.stochastic && has_lean_scale(rule, launch, loop) &&
         (try_with(DenseHints{}) ||
          try_with(LayoutHints<Walk::strided, Access::dense, Access::adjacent, 4>{}) ||
          try_with(LayoutHints<Walk::tiled, Access::adjacent, Access::staged>{}) ||
          try_with(LayoutHints<Walk::tiled, Access::staged, Access::adjacent>{}) ||
          try_with(LayoutHints<Walk::boxed, Access::adjacent, Access::staged>{}));
}

}  // namespace torchops::detail::cuda
