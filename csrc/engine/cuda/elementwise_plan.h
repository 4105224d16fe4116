// Turns an elementwise iteration space into launches: it picks the kernel (flat, tiled, boxed or
// strided, in that order of preference) and fills in its parameters. The kernels are in
// elementwise.cuh and boxes.cuh. This is host code that needs no GPU.
#pragma once

#include <algorithm>
#include <array>

#include "box_plan.h"
#include "tile_plan.h"

namespace torchops::detail::cuda {

// The strategies that a functor has kernels for, besides the strided one.
struct Strategies {
  bool flat, tiled, boxed;
};

// Calls `emit(launch, part)` for each launch, with the part of the iteration space that it covers.
template <class Emit>
void plan_launches(const IterSpace& space, int pack_size, Strategies strategies, Emit&& emit) {
  const Operand& lead = space.operand[0];
  if (strategies.flat && space.is_flat()) {
    ElementwiseLaunch launch(pack_size);
    launch.strategy = Strategy::flat;
    for (int k = 0; k < space.count; ++k) launch.flat.address[k] = space.operand[k].address;
    launch.blocks = plan_flat(launch.flat, space.size[0], lead.size, pack_size);
    return emit(launch, space);
  }
  const auto split = [&](int d, i64 first_extent) {
    for (const bool second : {false, true}) {
      IterSpace part(space);
      part.narrow(d, second ? first_extent : 0,
                  second ? space.size[d] - first_extent : first_extent);
      if (part.size[d] == 1 && d > 0) --part.rank;
      plan_launches(part, pack_size, strategies, emit);
    }
  };
  if (!fits_one_launch(space, pack_size, max_launch_rank(space.count))) {
    const i64 half = space.size[space.rank - 1] / 2;
    return split(space.rank - 1, half > 128 ? round_up<i64>(half, 128) : half);
  }
  // Without a flat kernel, a long contiguous output is split so that most of it is whole, aligned
  // packs. Its head and tail get launches of their own.
  if (!strategies.flat && space.rank == 1 && space.size[0] > kSplitEndsAbove &&
      lead.role == Role::output && lead.stride[0] == lead.size) {
    if (lead.address % 16 != 0)
      return split(0, ceil_div<u64>(-lead.address % kLineBytes, lead.size));
    if (space.size[0] % pack_size != 0) return split(0, space.size[0] / pack_size * pack_size);
  }
  ElementwiseLaunch launch(pack_size);
  if (strategies.tiled && space.rank > 1 && (space.size[0] < kShortRow || space.transposed_dim())) {
    IterSpace tiled(space);
    if (orient_for_tiles(tiled) && plan_tiles(launch, tiled, pack_size)) {
      const bool is_boxed =
          strategies.boxed && !are_good_tiles(launch, tiled) && BoxPlan::make(launch, space);
      return emit(launch, is_boxed ? space : tiled);
    }
  }
  if (strategies.boxed && BoxPlan::make(launch, space)) return emit(launch, space);
  launch.strategy = Strategy::strided;
  launch.shared_bytes = 0;
  launch.partial_packs = space.size[0] % pack_size != 0;
  launch.blocks = plan_strided(launch.strided, space, pack_size);
  emit(launch, space);
}

// Returns how operand `k` lies along the packs of a launch.
inline Access access_of(const ElementwiseLaunch& launch, const IterSpace& space, int k) {
  const Operand& x = space.operand[k];
  if (launch.strategy == Strategy::tiled && launch.tile_params.operand[k].pitch)
    return Access::staged;
  if (launch.strategy == Strategy::boxed && launch.box_params.region[k]) return Access::staged;
  bool dense =
      launch.strategy == Strategy::strided && padded_row(space, launch.pack_size) == space.size[0];
  for (i64 d = 0, stride = x.size; d < space.rank; stride *= space.size[d++])
    dense &= x.stride[d] == stride;
  if (dense && x.size != 0) return Access::dense;
  if (x.stride[0] != 0) return x.stride[0] == x.size ? Access::adjacent : Access::scattered;
  const bool moves = std::any_of(x.stride, x.stride + space.rank, [](i64 s) { return s != 0; });
  return moves ? Access::broadcast : Access::uniform;
}

// All that a generated kernel knows of its iteration space when it is compiled, and so its cache
// key.
struct Variant {
  Strategy strategy{};
  int rank = 0, pack_size = 0;
  bool partial_packs = false;
  std::array<Access, kMaxOperands> accesses{};

  bool operator==(const Variant& v) const {
    return strategy == v.strategy && rank == v.rank && pack_size == v.pack_size &&
           partial_packs == v.partial_packs &&
           !__builtin_memcmp(accesses.data(), v.accesses.data(), sizeof(accesses));
  }
};

// Returns the rank of a generated kernel's StridedParams. A boxed kernel reads its rank at run
// time, so two capacities serve every rank.
inline int rank_of(const ElementwiseLaunch& launch, const IterSpace& space) {
  if (launch.strategy != Strategy::boxed) return space.rank;
  return launch.strided.rank <= 10 ? 10 : max_launch_rank(space.count);
}

// Calls `emit(variant, launch)` for each launch of a generated kernel. A batch has no boxed kernel.
template <class Emit>
void plan_variants(const IterSpace& whole, bool is_batched, Emit&& emit) {
  // The widest operand sets the pack size. A broadcast one counts as half as wide.
  int widest = 1;
  for (int k = 0; k < whole.count; ++k) {
    const Operand& x = whole.operand[k];
    const bool large = std::count(x.stride, x.stride + whole.rank, 0) == 0;
    widest = std::max(widest, large ? x.size : x.size / 2);
  }
  plan_launches(whole, kPackBytes / widest, {true, true, !is_batched},
                [&](const ElementwiseLaunch& launch, const IterSpace& space) {
                  Variant variant{launch.strategy, rank_of(launch, space), launch.pack_size,
                                  launch.partial_packs};
                  for (int k = 0; k < space.count; ++k)
                    variant.accesses[k] = access_of(launch, space, k);
                  emit(variant, launch);
                });
}

}  // namespace torchops::detail::cuda
