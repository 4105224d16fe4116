// What the specialised kernels of the commonest casts with options know of an iteration space when
// compiled.
#pragma once

#include "../engine/cuda/elementwise_plan.h"
#include "rule.h"

namespace torchops::detail::cuda {

struct DenseTraits {
  static constexpr Strategy strategy = Strategy::strided;
  static constexpr int rank = 0, max_rank = 4;
  static constexpr bool partial_packs = false;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastScale ? Access::broadcast : Access::dense;
  }
};

template <Strategy OfStrategy, Access Out, Access In, int MaxRank = kMaxLaunchRank>
struct LayoutTraits : GenericTraits {
  static constexpr Strategy strategy = OfStrategy;
  static constexpr int max_rank = MaxRank;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastOut     ? Out
           : k == kCastIn    ? In
           : k == kCastScale ? Access::broadcast
                             : Access::uniform;
  }
};

// Whether the rule has functors for its two element sizes.
inline bool has_sized_functor(const CastRule& rule) {
  const DType scale = rule.scale_type;
  const bool common_scale = scale == DType::f32 || scale == DType::f16 || scale == DType::bf16;
  return rule.compute_type() == DType::f32 && common_scale && !rule.is_copy();
}

// Whether each pack of the launch has one scale, and that a float32.
inline bool has_one_scale_per_pack(const CastRule& rule, const ElementwiseLaunch& launch,
                                   const IterSpace& space) {
  const Access scale = access_of(launch, space, kCastScale);
  const bool spans_rows = launch.strategy == Strategy::strided && launch.partial_packs;
  return rule.scale_type == DType::f32 &&
         (scale == Access::uniform || (scale == Access::broadcast && !spans_rows));
}

// Whether the launch's output, input and rank are as the traits say.
template <class Traits>
bool traits_match(const ElementwiseLaunch& launch, const IterSpace& space) {
  return launch.strategy == Traits::strategy && launch.strided.rank <= Traits::max_rank &&
         (Traits::partial_packs || !launch.partial_packs) &&
         access_of(launch, space, kCastOut) == Traits::access(kCastOut) &&
         access_of(launch, space, kCastIn) == Traits::access(kCastIn);
}

// Whether the launch is dense, also in its positions, and no pack's positions cross 2^32.
inline bool is_dense_stochastic(const CastRule& rule, const ElementwiseLaunch& launch,
                                const IterSpace& space) {
  const u32 first = space.operand[kCastPosition].address;
  return traits_match<DenseTraits>(launch, space) && has_one_scale_per_pack(rule, launch, space) &&
         access_of(launch, space, kCastPosition) == Access::dense &&
         (first % launch.pack_size == 0 || first + space.elements() <= 1ll << 32);
}

// Calls `visit(Traits{})` and returns true, if some traits hold for the launch.
template <class Visit>
bool with_specialised_traits(const CastRule& rule, const ElementwiseLaunch& launch,
                             const IterSpace& space, Visit visit) {
  const auto try_with = [&](auto traits) {
    return traits_match<decltype(traits)>(launch, space) && (visit(traits), true);
  };
  return !rule.stochastic && has_one_scale_per_pack(rule, launch, space) &&
         (try_with(DenseTraits{}) ||
          try_with(LayoutTraits<Strategy::strided, Access::dense, Access::adjacent, 4>{}) ||
          try_with(LayoutTraits<Strategy::tiled, Access::adjacent, Access::staged>{}) ||
          try_with(LayoutTraits<Strategy::tiled, Access::staged, Access::adjacent>{}) ||
          try_with(LayoutTraits<Strategy::boxed, Access::adjacent, Access::staged>{}));
}

}  // namespace torchops::detail::cuda
