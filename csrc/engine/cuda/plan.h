// Turns a loop into launches: picks the walk and fills in its kernel arguments. Host code that
// needs no GPU.
#pragma once

#include <algorithm>
#include <array>

#include "box_plan.h"
#include "tile_plan.h"

namespace torchops::detail::cuda {

// The walks that a functor has kernels for, besides the strided one.
struct Walks {
  bool flat, tiled, boxed;
};

// Calls `emit(launch, loop)` for each launch, with the part of the loop that it covers.
template <class Emit>
void plan_launches(const Loop& loop, int lanes, Walks walks, Emit&& emit) {
  const Operand& lead = loop.operand[0];
  if (walks.flat && loop.is_flat()) {
    Launch launch(lanes);
    launch.walk = Walk::flat;
    for (int k = 0; k < loop.count; ++k) launch.flat.address[k] = loop.operand[k].address;
    launch.blocks = plan_flat(launch.flat, loop.size[0], lead.size, lanes);
    return emit(launch, loop);
  }
  const auto split = [&](int d, i64 first_extent) {
    for (const bool second : {false, true}) {
      Loop part(loop);
      part.narrow(d, second ? first_extent : 0,
                  second ? loop.size[d] - first_extent : first_extent);
      if (part.size[d] == 1 && d > 0) --part.rank;
      plan_launches(part, lanes, walks, emit);
    }
  };
  if (!fits_one_launch(loop, lanes, most_rank(loop.count))) {
    const i64 half = loop.size[loop.rank - 1] / 2;
    return split(loop.rank - 1, half > 128 ? round_up<i64>(half, 128) : half);
  }
  // Without a flat walk, a long run leaves its odd ends to launches of their own.
  if (!walks.flat && loop.rank == 1 && loop.size[0] > kSplitEndsAbove &&
      lead.role == Role::output && lead.stride[0] == lead.size) {
    if (lead.address % 16 != 0)
      return split(0, ceil_div<u64>(-lead.address % kLineBytes, lead.size));
    if (loop.size[0] % lanes != 0) return split(0, loop.size[0] / lanes * lanes);
  }
  Launch launch(lanes);
  if (walks.tiled && loop.rank > 1 && (loop.size[0] < kShortRow || loop.transposed_dim())) {
    Loop tiled(loop);
    if (orient_for_tiles(tiled) && plan_tiles(launch, tiled, lanes)) {
      const bool is_boxed =
          walks.boxed && !are_good_tiles(launch, tiled) && BoxPlan::make(launch, loop);
      return emit(launch, is_boxed ? loop : tiled);
    }
  }
  if (walks.boxed && BoxPlan::make(launch, loop)) return emit(launch, loop);
  launch.walk = Walk::strided;
  launch.shared_bytes = 0;
  launch.ragged = loop.size[0] % lanes != 0;
  launch.blocks = plan_strided(launch.nest, loop, lanes);
  emit(launch, loop);
}

// How operand `k` lies along the packs of a launch.
inline Access access_of(const Launch& launch, const Loop& loop, int k) {
  const Operand& x = loop.operand[k];
  if (launch.walk == Walk::tiled && launch.tiling.operand[k].pitch) return Access::staged;
  if (launch.walk == Walk::boxed && launch.boxing.region[k]) return Access::staged;
  bool dense = launch.walk == Walk::strided && padded_row(loop, launch.lanes) == loop.size[0];
  for (i64 d = 0, stride = x.size; d < loop.rank; stride *= loop.size[d++])
    dense &= x.stride[d] == stride;
  if (dense && x.size != 0) return Access::dense;
  if (x.stride[0] != 0) return x.stride[0] == x.size ? Access::adjacent : Access::scattered;
  const bool moves = std::any_of(x.stride, x.stride + loop.rank, [](i64 s) { return s != 0; });
  return moves ? Access::repeated : Access::uniform;
}

// All that a generated kernel knows of its loop when it is compiled.
struct Variant {
  Walk walk{};
  int rank = 0, lanes = 0;
  bool ragged = false;
  std::array<Access, kMaxOperands> accesses{};

  bool operator==(const Variant& v) const {
    return walk == v.walk && rank == v.rank && lanes == v.lanes && ragged == v.ragged &&
           !__builtin_memcmp(accesses.data(), v.accesses.data(), sizeof(accesses));
  }
};

// The rank of a generated kernel's Nest. A kernel of boxes serves many.
inline int rank_of(const Launch& launch, const Loop& loop) {
  if (launch.walk != Walk::boxed) return loop.rank;
  return launch.nest.rank <= 10 ? 10 : most_rank(loop.count);
}

// Calls `emit(variant, launch)` for each launch of a generated kernel. Batches have no boxes.
template <class Emit>
void plan_variants(const Loop& whole, bool is_batched, Emit&& emit) {
  int widest = 1;  // an operand that is broadcast counts half
  for (int k = 0; k < whole.count; ++k) {
    const Operand& x = whole.operand[k];
    const bool large = std::count(x.stride, x.stride + whole.rank, 0) == 0;
    widest = std::max(widest, large ? x.size : x.size / 2);
  }
  plan_launches(whole, kPackBytes / widest, {true, true, !is_batched},
                [&](const Launch& launch, const Loop& loop) {
                  Variant variant{launch.walk, rank_of(launch, loop), launch.lanes, launch.ragged};
                  for (int k = 0; k < loop.count; ++k)
                    variant.accesses[k] = access_of(launch, loop, k);
                  emit(variant, launch);
                });
}

}  // namespace torchops::detail::cuda
