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

template <Access Out, Access In>
struct TileHints : NoHints {
  static constexpr Walk walk = Walk::tiled;
  TORCHOPS_INLINE static constexpr Access access(int k) {
    return k == kCastOut ? Out : k == kCastIn ? In : Access::repeated;
  }
};

// Calls `visit(Hints{})` and returns true, if some hints hold for the launch.
template <class Visit>
bool with_lean_hints(const CastRule& rule, const Launch& launch, const Loop& loop, Visit visit) {
  if (rule.stochastic || rule.scale_type != DType::f32 || loop.operand[kCastScale].stride[0] != 0)
    return false;
  const auto are = [&](Access out, Access in) {
    return access_of(launch, loop, kCastOut) == out && access_of(launch, loop, kCastIn) == in;
  };
  if (are(Access::adjacent, Access::staged)) visit(TileHints<Access::adjacent, Access::staged>{});
  else if (are(Access::staged, Access::adjacent))
    visit(TileHints<Access::staged, Access::adjacent>{});
  else if (are(Access::dense, Access::dense) && !launch.ragged && loop.rank <= DenseHints::max_rank)
    visit(DenseHints{});
  else return false;
  return true;
}

}  // namespace torchops::detail::cuda
