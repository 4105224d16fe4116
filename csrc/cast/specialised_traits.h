// The kernel traits of the specialised GPU casts, and the tests of whether a launch satisfies them.
#pragma once

#include "../engine/cuda/elementwise_plan.h"
#include "rule.h"

namespace torchops::detail::cuda {

// These traits promise dense operands, whole packs, and one scale for each pack.
struct DenseTraits {
  static constexpr Strategy strategy = Strategy::strided;
  static constexpr int rank = 0, max_rank = 4;
  static constexpr bool partial_packs = false;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastScale ? Access::broadcast : Access::dense;
  }
};

// These traits fix the strategy and how the output and the input are accessed. Each pack has one
// scale, and positions are unused.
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

// Returns whether a GeneralCast is compiled for the rule's two element sizes.
inline bool has_sized_functor(const CastRule& rule) {
  const DType scale = rule.scale_type;
  const bool common_scale = scale == DType::f32 || scale == DType::f16 || scale == DType::bf16;
  return rule.compute_type() == DType::f32 && common_scale && !rule.is_copy();
}

// Returns whether each pack of the launch has a single scale, of dtype float32.
inline bool has_one_scale_per_pack(const CastRule& rule, const ElementwiseLaunch& launch,
                                   const IterSpace& space) {
  const Access scale = access_of(launch, space, kCastScale);
  const bool spans_rows = launch.strategy == Strategy::strided && launch.partial_packs;
  return rule.scale_type == DType::f32 &&
         (scale == Access::uniform || (scale == Access::broadcast && !spans_rows));
}

// Returns whether the launch's strategy, rank, output and input are as the traits promise.
template <class Traits>
bool traits_match(const ElementwiseLaunch& launch, const IterSpace& space) {
  return launch.strategy == Traits::strategy && launch.strided.rank <= Traits::max_rank &&
         (Traits::partial_packs || !launch.partial_packs) &&
         access_of(launch, space, kCastOut) == Traits::access(kCastOut) &&
         access_of(launch, space, kCastIn) == Traits::access(kCastIn);
}

// Returns whether StochasticCast can run the launch: it is dense, also in its positions, and no
// pack's positions cross a multiple of 2^32.
inline bool is_dense_stochastic(const CastRule& rule, const ElementwiseLaunch& launch,
                                const IterSpace& space) {
  const u32 first = space.operand[kCastPosition].address;
  return traits_match<DenseTraits>(launch, space) && has_one_scale_per_pack(rule, launch, space) &&
         access_of(launch, space, kCastPosition) == Access::dense &&
         (first % launch.pack_size == 0 || first + space.elements() <= 1ll << 32);
}

// Calls `visit(Traits{})` with the first traits that the launch satisfies, and returns whether
// there were any.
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
