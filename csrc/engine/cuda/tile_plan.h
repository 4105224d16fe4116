// Chooses the tiles for the tiled walk. Host code that needs no GPU.
#pragma once

#include <algorithm>

#include "launch_plan.h"

namespace torchops::detail::cuda {

// Moves the two dimensions of the tiles to the front. Packs lie along the output's own innermost
// dimension unless that is very short, like the 3 channels of a channels_last image.
inline bool orient_for_tiles(Loop& loop) {
  const int transposed = loop.transposed_dim();
  if (transposed) loop.swap_dims(1, transposed);
  if (loop.size[0] * loop.size[1] < kTileFrom) return false;
  if (loop.size[0] >= kShortRow || loop.size[1] < loop.size[0]) return transposed != 0;
  const auto is_sparse = [&](const Operand& x) {
    return x.size >= kWideElement && is_stepped(loop, x);
  };
  if (!transposed && std::any_of(loop.operand, loop.operand + loop.count, is_sparse)) return false;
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

// Whether the tiles are well filled, and move in whole 16 bytes. Boxes beat those that are not.
inline bool are_good_tiles(const Launch& launch, const Loop& loop) {
  const Tiling<kMaxOperands>& tiling = launch.tiling;
  if (std::min(tiling.width, tiling.columns) * tiling.height.divisor < kFullTile) return false;
  for (int k = 0; k < loop.count; ++k) {
    const Operand& x = loop.operand[k];
    const bool is_staged = tiling.operand[k].pitch != 0;
    const bool is_scattered = !is_staged && x.role == Role::input && x.stride[0] > x.size;
    if (is_scattered && x.stride[1] != 0) return false;
    if (is_staged ? tiling.operand[k].gap == 0 : !x.in_memory() || x.stride[0] != x.size) continue;
    u64 bits = x.address | loop.size[is_staged] * x.size;
    for (int d = 0; d < loop.rank; ++d) bits |= d == is_staged ? 0 : x.stride[d];
    if (bits % (is_staged ? 16 : std::min(16, launch.lanes * x.size)) != 0) return false;
  }
  return true;
}

}  // namespace torchops::detail::cuda
