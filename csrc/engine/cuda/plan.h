// Turns a loop into launches: picks the walk and fills in its kernel arguments. Host code that
// needs no GPU.
#pragma once

#include <algorithm>
#include <array>

#include "../loop.h"
#include "geometry.h"
#include "staging.cuh"

namespace torchops::detail::cuda {

enum class Walk : u8 { flat, strided, tiled };

// Indices of one strided or tiled launch, after rows are padded to a pack.
constexpr i64 kMaxLaunchIndices = (1ll << 31) - (1 << 16);

struct Launch {
  Walk walk;
  int lanes;
  u32 blocks;
  u32 shared_bytes = 0;
  bool ragged = false;
  Flat<kMaxOperands> flat;
  Nest<kMaxOperands> nest;
  Tiling<kMaxOperands> tiling;

  explicit Launch(int lanes) : lanes(lanes) {}  // the arrays are filled in as far as they are used

  const void* geometry() const {
    return walk == Walk::flat ? static_cast<const void*>(&flat) : &nest;
  }
};

// Single elements come first, until operand 0, of `size` bytes an element, starts a cache line.
template <int K>
u32 plan_flat(Flat<K>& flat, u64 count, int size, int lanes) {
  flat.head = std::min<u64>(count, -flat.address[0] % kLineBytes / size);
  flat.packs = (count - flat.head) / lanes;
  flat.tail = (count - flat.head) % lanes;
  return ceil_div<u64>(flat.packs + flat.head + flat.tail, kThreads);
}

inline i64 padded_row(const Loop& loop, int lanes) {
  return loop.rank == 1 ? loop.size[0] : std::max<i64>(loop.size[0], lanes);
}

inline bool fits_one_launch(const Loop& loop, int lanes, int rank = kLaunchRank) {
  return loop.rank <= rank &&
         loop.elements() / loop.size[0] * padded_row(loop, lanes) <= kMaxLaunchIndices;
}

template <int K, int Rank>
u32 plan_strided(Nest<K, Rank>& nest, const Loop& loop, int lanes) {
  nest.rank = loop.rank;
  nest.row = loop.size[0];
  nest.count = loop.elements() / loop.size[0] * padded_row(loop, lanes);
  for (int d = 0; d < loop.rank - 1; ++d) {
    nest.dim[d] = Divider::by(d == 0 ? padded_row(loop, lanes) : loop.size[d]);
  }
  for (int k = 0; k < std::min(loop.count, K); ++k) {
    nest.operand[k].address = loop.operand[k].address;
    for (int d = 0; d < std::min(loop.rank, Rank); ++d)
      nest.operand[k].stride[d] = loop.operand[k].stride[d];
  }
  return ceil_div<u32>(nest.count, lanes * kThreads);
}

// Moves the two dimensions of the tiles to the front. Packs lie along the output's own innermost
// dimension unless that is very short, like the 3 channels of a channels_last image.
inline bool orient_for_tiles(Loop& loop) {
  const int transposed = loop.transposed_dim();
  if (transposed) loop.swap_dims(1, transposed);
  if (loop.size[0] * loop.size[1] < kTileFrom) return false;
  if (loop.size[0] >= kShortRow || loop.size[1] < loop.size[0]) return transposed != 0;
  loop.swap_dims(0, 1);
  return true;
}

// Returns false if the loop's operands do not fit in shared memory.
inline bool plan_tiles(Launch& launch, const Loop& loop, int lanes) {
  const auto staged = [](const Operand& x) {
    return x.in_memory() && x.stride[1] == x.size && x.stride[0] > x.size;
  };
  int narrowest = 8;
  for (int k = 0; k < loop.count; ++k) {
    if (staged(loop.operand[k])) narrowest = std::min(narrowest, loop.operand[k].size);
  }
  const i64 columns = loop.size[0], rows = loop.size[1], strip = 8 * lanes;
  const i64 tallest = narrowest == 1 ? 2 * kTileRows : kTileRows;
  const i64 height =
      rows <= tallest ? rows : round_up<i64>(ceil_div(rows, ceil_div(rows, tallest)), 16);

  Tiling<kMaxOperands>& tiling = launch.tiling;
  tiling.stages_outputs = false;
  i64 column_bytes = 0;
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    const i64 run = height * x.size;
    // Touching runs stay so and are copied as one, unless that would put a warp in few banks.
    // Otherwise a gap of 16 bytes after each pack of columns gives each thread banks of its own.
    const bool one_run = height == rows && x.stride[0] == run && (run % 16 != 0 || run == 16);
    tiling.operand[k].pitch = !staged(x) ? 0 : one_run ? run : round_up<i64>(run, 16);
    tiling.operand[k].gap = one_run ? 0 : 16;
    tiling.operand[k].size = x.size;
    tiling.stages_outputs |= staged(x) && x.role == Role::output;
    column_bytes += tiling.operand[k].pitch;
  }
  const i64 widest = std::min(kTileElements / height, kTileBytes / std::max<i64>(column_bytes, 1));
  const i64 across = ceil_div(columns, std::max<i64>(widest / strip, 1) * strip);
  const i64 width = round_up(ceil_div(columns, across), strip);
  launch.shared_bytes = 0;
  for (int k = 0; k < loop.count; ++k) {
    tiling.operand[k].shared = launch.shared_bytes;
    if (tiling.operand[k].pitch)
      launch.shared_bytes +=
          round_up<i64>(width * tiling.operand[k].pitch + width / lanes * tiling.operand[k].gap,
                        16) +
          16;
  }
  if (launch.shared_bytes > kMaxSharedBytes) return false;

  tiling.columns = columns, tiling.rows = rows, tiling.width = width;
  tiling.height = Divider::by(height);
  plan_strided(launch.nest, loop, lanes);
  launch.blocks = 1;
  for (int d = 0; d < loop.rank; ++d) {
    const i64 tiles = ceil_div(loop.size[d], d == 0 ? width : d == 1 ? height : 1);
    launch.nest.dim[d] = Divider::by(tiles);
    launch.blocks *= tiles;
  }
  launch.walk = Walk::tiled;
  launch.ragged = columns % lanes != 0;
  return true;
}

// The walks that a functor has kernels for, besides the strided one.
struct Walks {
  bool flat, tiled;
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
  if (!fits_one_launch(loop, lanes)) {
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
    if (orient_for_tiles(tiled) && plan_tiles(launch, tiled, lanes)) return emit(launch, tiled);
  }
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

// Calls `emit(variant, launch)` for each launch of a generated kernel.
template <class Emit>
void plan_variants(const Loop& whole, Emit&& emit) {
  int widest = 1;  // an operand that is broadcast counts half
  for (int k = 0; k < whole.count; ++k) {
    const Operand& x = whole.operand[k];
    const bool large = std::count(x.stride, x.stride + whole.rank, 0) == 0;
    widest = std::max(widest, large ? x.size : x.size / 2);
  }
  plan_launches(whole, kPackBytes / widest, {true, true},
                [&](const Launch& launch, const Loop& loop) {
                  Variant variant{launch.walk, loop.rank, launch.lanes, launch.ragged};
                  for (int k = 0; k < loop.count; ++k)
                    variant.accesses[k] = access_of(launch, loop, k);
                  emit(variant, launch);
                });
}

}  // namespace torchops::detail::cuda
