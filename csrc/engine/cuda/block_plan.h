// Plans the walk over blocks (blocks.cuh). Host code that needs no GPU.
//
// A thread block takes a *tile*, which holds whole blocks. One that is too tall is cut into parts
// for a cluster.
#pragma once

#include <algorithm>
#include <optional>

#include "../loop.h"
#include "block_geometry.h"
#include "machine.h"

namespace torchops::detail::cuda {

// All that a generated kernel knows of its blocks when it is compiled.
struct BlockVariant {
  int abreast = 0;  // neighbouring threads along u
  bool spans_u = false, spans_v = false, transposes = false;
  bool swizzles = false, clustered = false, ragged = false;

#define TORCHOPS_EACH_BLOCK_FIELD(X) \
  X(abreast) X(spans_u) X(spans_v) X(transposes) X(swizzles) X(clustered) X(ragged)

  bool operator==(const BlockVariant& v) const {
#define TORCHOPS_SAME(field) field == v.field&&
    return TORCHOPS_EACH_BLOCK_FIELD(TORCHOPS_SAME) true;
#undef TORCHOPS_SAME
  }
};

// Dimension 0 is the matrices' columns, 1 their rows, and the others count them. The operands are
// the functor's. The data is adjacent along dimension 0, and the scale's strides are for blocks.
struct BlockLoop : Loop {
  i64 block[2];
  bool pairs, swizzles;

  BlockLoop() {}

  void merge_matrices() {
    int kept = std::min(rank, 3);
    for (int d = kept; d < rank; ++d) {
      if (continues(kept - 1, d)) size[kept - 1] *= size[d];
      else swap_dims(kept++, d);
    }
    rank = kept;
  }
};

struct BlockLaunch {
  BlockVariant variant;
  Blocks geometry{};
  u32 blocks, threads, teams, parts;

  // Nothing, where this walk cannot take the loop or is not needed.
  static std::optional<BlockLaunch> of(const BlockLoop& loop, Machine machine) {
    const Operand& x = loop.operand[Blocks::kInput];
    const int u = x.stride[0] != x.size, v = 1 - u;
    const auto [shortest, longest] = std::minmax(loop.size[0], loop.size[1]);
    if (x.stride[u] != x.size || shortest < kShortRow || longest > 1 << 30 || loop.rank > 4 ||
        (loop.block[1] == 1 && (u == 0 || loop.block[0] == 1))) {
      return {};
    }
    BlockLaunch launch;
    if (!launch.choose_tile(loop, u, v, machine) || !launch.cover(loop, u, v)) return {};
    launch.describe_operands(loop, u, v);
    return launch;
  }

 private:
  static constexpr int N = kSquareSide, kWhole = 31;

  // From an element to its block, or -1 if no shift does that.
  static int shift_of(const BlockLoop& loop, int d) {
    const i64 block = loop.block[d];
    if (block >= loop.size[d]) return kWhole;
    return (block & (block - 1)) || (block > 1 && block < 2 * N) ? -1 : __builtin_ctzll(block);
  }

  bool choose_tile(const BlockLoop& loop, int u, int v, Machine machine) {
    const int shift_u = shift_of(loop, u), shift_v = shift_of(loop, v);
    if (shift_u < 0 || shift_v < 0) return false;
    geometry.shift_u = shift_u, geometry.shift_v = shift_v;
    const auto squares = [&](int d) {
      return ceil_div<i64>(std::min(loop.block[d], loop.size[d]), N);
    };

    const i64 tall = std::max<i64>(squares(v), kSquaresInLine);
    parts = 1;
    while (tall > parts * kTallestTile && parts < u32(machine.most_cluster)) parts *= 2;
    const i64 down = round_up<i64>(ceil_div<i64>(tall, parts), 8);
    const bool is_narrow = loop.pairs || down * kSquaresAbreast > kMostTeamThreads;
    const i64 abreast = is_narrow ? kSquaresAbreast / 2 : kSquaresAbreast;
    i64 across = abreast;
    while (across < squares(u) || (across < kSquaresInLine && across * down < kThreads))
      across *= 2;
    if (across * down > kMostTeamThreads) return false;

    variant.transposes = u == 1, variant.clustered = parts > 1;
    variant.spans_u = shift_u != 0, variant.spans_v = shift_v != 0;
    variant.abreast = variant.transposes ? abreast : std::min<i64>(across, kSquaresInLine);
    threads = variant.abreast * down, teams = across / variant.abreast;
    const u32 slots_u = std::max<u32>(across * N >> shift_u, 1);
    const u32 slots_v = std::max<u32>(down * N >> shift_v, 1);
    geometry.slots = slots_u * slots_v, geometry.pitch = variant.spans_v ? slots_u : slots_v;
    return geometry.slots * (1 + variant.clustered) <= kMostBlockSlots;
  }

  bool cover(const BlockLoop& loop, int u, int v) {
    const i64 tiles_u = ceil_div<i64>(loop.size[u], teams * variant.abreast * N);
    const i64 tiles_v = ceil_div<i64>(loop.size[v], threads / variant.abreast * parts * N);
    const i64 count = loop.elements() / loop.size[0] / loop.size[1] * tiles_u * tiles_v * parts;
    if (count >= 1ll << 31) return false;
    blocks = count;
    geometry.size_u = loop.size[u], geometry.size_v = loop.size[v];
    geometry.parts = Divider::by(parts);
    geometry.tiles_u = Divider::by(tiles_u), geometry.tiles_v = Divider::by(tiles_v);
    geometry.matrices = Divider::by(loop.rank > 2 ? loop.size[2] : 1);
    return true;
  }

  void describe_operands(const BlockLoop& loop, int u, int v) {
    const auto plane = [&](const Operand& x) {
      const auto outer = [&](int d) { return d < loop.rank ? x.stride[d] : 0; };
      return Plane{x.address, x.stride[u], x.stride[v], {outer(2), outer(3)}};
    };
    geometry.data = plane(loop.operand[Blocks::kData]);
    geometry.scale = plane(loop.operand[Blocks::kScale]);
    const Plane& x = geometry.input = plane(loop.operand[Blocks::kInput]);
    for (int k = Blocks::kUniform; k < loop.count; ++k) {
      if (loop.operand[k].role == Role::position) geometry.position = plane(loop.operand[k]);
      else geometry.uniform[k - Blocks::kUniform] = loop.operand[k].address;
    }
    variant.swizzles = loop.swizzles;
    variant.ragged = (loop.size[0] | loop.size[1]) % N != 0 || geometry.data.address % N != 0 ||
                     (x.address | x.v | x.matrix[0] | x.matrix[1]) % 16 != 0;
  }
};

}  // namespace torchops::detail::cuda
