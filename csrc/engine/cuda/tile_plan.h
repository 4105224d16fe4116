// Chooses the tiles of the tiled kernel (elementwise.cuh), for elementwise_plan.h. This is host
// code that needs no GPU.
#pragma once

#include <algorithm>

#include "elementwise_launch.h"

namespace torchops::detail::cuda {

// Moves the two dimensions to be tiled to the front, or returns false if tiles would not help.
// Packs lie along the output's innermost dimension unless that is very short, like the 3 channels
// of a channels_last image.
inline bool orient_for_tiles(IterSpace& space) {
  const int transposed = space.transposed_dim();
  if (transposed) space.swap_dims(1, transposed);
  if (space.size[0] * space.size[1] < kMinTiledElements) return false;
  if (space.size[0] >= kShortRow || space.size[1] < space.size[0]) return transposed != 0;
  const auto is_sparse = [&](const Operand& x) {
    return x.size >= kWideElement && is_stepped(space, x);
  };
  if (!transposed && std::any_of(space.operand, space.operand + space.count, is_sparse))
    return false;
  space.swap_dims(0, 1);
  return true;
}

// Chooses the tile's size and its layout in shared memory. Returns false if it does not fit there.
inline bool plan_tiles(ElementwiseLaunch& launch, const IterSpace& space, int pack_size) {
  const auto staged = [](const Operand& x) {
    return x.in_memory() && x.stride[1] == x.size && x.stride[0] > x.size;
  };
  int narrowest = 8;
  for (int k = 0; k < space.count; ++k) {
    if (staged(space.operand[k])) narrowest = std::min(narrowest, space.operand[k].size);
  }
  // A strip is the columns that eight neighbouring threads take (Tile::compute).
  const i64 columns = space.size[0], rows = space.size[1], strip = 8 * pack_size;
  const i64 tallest = narrowest == 1 ? 2 * kTileRows : kTileRows;
  const i64 height =
      rows <= tallest ? rows : round_up<i64>(ceil_div(rows, ceil_div(rows, tallest)), 16);

  TileParams<kMaxOperands>& tile_params = launch.tile_params;
  tile_params.stages_outputs = false;
  i64 column_bytes = 0;
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    const i64 run = height * x.size;
    // Columns that are contiguous in global memory stay so, and are copied as one run, unless that
    // would put a warp's accesses in few banks. Otherwise 16 bytes of padding after each pack of
    // columns give each thread banks of its own.
    const bool one_run = height == rows && x.stride[0] == run && (run % 16 != 0 || run == 16);
    tile_params.operand[k].pitch = !staged(x) ? 0 : one_run ? run : round_up<i64>(run, 16);
    tile_params.operand[k].gap = one_run ? 0 : 16;
    tile_params.operand[k].size = x.size;
    tile_params.stages_outputs |= staged(x) && x.role == Role::output;
    column_bytes += tile_params.operand[k].pitch;
  }
  const i64 widest = std::min(kTileElements / height, kTileBytes / std::max<i64>(column_bytes, 1));
  const i64 across = ceil_div(columns, std::max<i64>(widest / strip, 1) * strip);
  const i64 width = round_up(ceil_div(columns, across), strip);
  launch.shared_bytes = 0;
  for (int k = 0; k < space.count; ++k) {
    tile_params.operand[k].shared = launch.shared_bytes;
    if (tile_params.operand[k].pitch)
      launch.shared_bytes += round_up<i64>(width * tile_params.operand[k].pitch +
                                               width / pack_size * tile_params.operand[k].gap,
                                           16) +
                             16;
  }
  if (launch.shared_bytes > kMaxSharedBytes) return false;

  tile_params.columns = columns, tile_params.rows = rows, tile_params.width = width;
  tile_params.height = Divider::by(height);
  plan_strided(launch.strided, space, pack_size);
  launch.blocks = 1;
  for (int d = 0; d < space.rank; ++d) {
    const i64 tiles = ceil_div(space.size[d], d == 0 ? width : d == 1 ? height : 1);
    launch.strided.dim[d] = Divider::by(tiles);
    launch.blocks *= tiles;
  }
  launch.strategy = Strategy::tiled;
  launch.partial_packs = columns % pack_size != 0;
  return true;
}

// Returns whether the tiles are well filled, and are moved by aligned vector instructions. Where
// they are not, the boxed kernel is faster.
inline bool are_good_tiles(const ElementwiseLaunch& launch, const IterSpace& space) {
  const TileParams<kMaxOperands>& tile_params = launch.tile_params;
  if (std::min(tile_params.width, tile_params.columns) * tile_params.height.divisor < kFullTile)
    return false;
  for (int k = 0; k < space.count; ++k) {
    const Operand& x = space.operand[k];
    const bool is_staged = tile_params.operand[k].pitch != 0;
    const bool is_scattered = !is_staged && x.role == Role::input && x.stride[0] > x.size;
    if (is_scattered && x.stride[1] != 0) return false;
    if (is_staged ? tile_params.operand[k].gap == 0 : !x.in_memory() || x.stride[0] != x.size)
      continue;
    // `is_staged` also serves as the dimension along which the operand is contiguous.
    u64 bits = x.address | space.size[is_staged] * x.size;
    for (int d = 0; d < space.rank; ++d) bits |= d == is_staged ? 0 : x.stride[d];
    if (bits % (is_staged ? 16 : std::min(16, launch.pack_size * x.size)) != 0) return false;
  }
  return true;
}

}  // namespace torchops::detail::cuda
