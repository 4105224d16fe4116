// Plans the block-quantisation kernel (block_quant.cuh). This is host code that needs no GPU.
//
// A thread block takes a *tile*, which holds whole quantisation blocks. A tile that is too tall
// (too long along `v`) is shared by the thread blocks of a cluster.
#pragma once

#include <algorithm>
#include <optional>

#include "../iter_space.h"
#include "block_quant_params.h"
#include "device_info.h"

namespace torchops::detail::cuda {

// All that a generated block-quantisation kernel knows when it is compiled, and so its cache key.
struct BlockQuantVariant {
  int threads_along_u = 0;  // This many neighbouring threads lie side by side along u.
  // `spans_u` and `spans_v` say that a quantisation block has several elements along that
  // dimension. `transposes` says that the output is contiguous along v.
  bool spans_u = false, spans_v = false, transposes = false;
  bool swizzles = false, clustered = false, partial_packs = false;

#define TORCHOPS_EACH_BLOCK_QUANT_FIELD(X) \
  X(threads_along_u) X(spans_u) X(spans_v) X(transposes) X(swizzles) X(clustered) X(partial_packs)

  bool operator==(const BlockQuantVariant& v) const {
#define TORCHOPS_SAME(field) field == v.field&&
    return TORCHOPS_EACH_BLOCK_QUANT_FIELD(TORCHOPS_SAME) true;
#undef TORCHOPS_SAME
  }
};

// The work of the kernel. Dimension 0 is the matrices' columns, 1 is their rows, and the others
// count the matrices. The operands are the functor's. The quantised data is contiguous along
// dimension 0, and the scale's strides lead from one quantisation block to the next.
struct BlockQuantSpace : IterSpace {
  i64 block[2];          // A quantisation block has these sizes along dimensions 0 and 1.
  bool pairs, swizzles;  // The data is float4 pairs; the scales have the layout of swizzle.h.

  BlockQuantSpace() {}

  void merge_matrices() {
    int kept = std::min(rank, 3);
    for (int d = kept; d < rank; ++d) {
      if (continues(kept - 1, d)) size[kept - 1] *= size[d];
      else swap_dims(kept++, d);
    }
    rank = kept;
  }
};

struct BlockQuantLaunch {
  BlockQuantVariant variant;
  BlockQuantParams params{};
  u32 blocks, threads, groups_per_block, cluster_size;

  // Returns no plan if this kernel cannot take the iteration space, or is not needed for it.
  static std::optional<BlockQuantLaunch> of(const BlockQuantSpace& space, DeviceInfo device_info) {
    const Operand& x = space.operand[BlockQuantParams::kInput];
    const int u = x.stride[0] != x.size, v = 1 - u;
    const auto [shortest, longest] = std::minmax(space.size[0], space.size[1]);
    if (x.stride[u] != x.size || shortest < kShortRow || longest > 1 << 30 || space.rank > 4 ||
        (space.block[1] == 1 && (u == 0 || space.block[0] == 1))) {
      return {};
    }
    BlockQuantLaunch launch;
    if (!launch.choose_tile(space, u, v, device_info) || !launch.cover(space, u, v)) return {};
    launch.describe_operands(space, u, v);
    return launch;
  }

 private:
  static constexpr int N = kThreadTileSide, kWhole = 31;

  // Returns the shift from an element's index to its quantisation block's, along dimension `d`, or
  // -1 if the kernel cannot take that block size. kWhole maps every index to block 0.
  static int shift_of(const BlockQuantSpace& space, int d) {
    const i64 block = space.block[d];
    if (block >= space.size[d]) return kWhole;
    return (block & (block - 1)) || (block > 1 && block < 2 * N) ? -1 : __builtin_ctzll(block);
  }

  // Chooses how many thread tiles a thread block has along u (`across`) and along v (`down`).
  bool choose_tile(const BlockQuantSpace& space, int u, int v, DeviceInfo device_info) {
    const int shift_u = shift_of(space, u), shift_v = shift_of(space, v);
    if (shift_u < 0 || shift_v < 0) return false;
    params.shift_u = shift_u, params.shift_v = shift_v;
    const auto thread_tiles = [&](int d) {
      return ceil_div<i64>(std::min(space.block[d], space.size[d]), N);
    };

    const i64 tall = std::max<i64>(thread_tiles(v), kThreadTilesPerSide);
    cluster_size = 1;
    while (tall > cluster_size * kMaxTileHeight && cluster_size < u32(device_info.max_cluster_size))
      cluster_size *= 2;
    const i64 down = round_up<i64>(ceil_div<i64>(tall, cluster_size), 8);
    const bool is_narrow = space.pairs || down * kTransposingThreadsAlongU > kMaxGroupThreads;
    const i64 threads_along_u =
        is_narrow ? kTransposingThreadsAlongU / 2 : kTransposingThreadsAlongU;
    i64 across = threads_along_u;
    while (across < thread_tiles(u) || (across < kThreadTilesPerSide && across * down < kThreads))
      across *= 2;
    if (across * down > kMaxGroupThreads) return false;

    variant.transposes = u == 1, variant.clustered = cluster_size > 1;
    variant.spans_u = shift_u != 0, variant.spans_v = shift_v != 0;
    variant.threads_along_u =
        variant.transposes ? threads_along_u : std::min<i64>(across, kThreadTilesPerSide);
    threads = variant.threads_along_u * down, groups_per_block = across / variant.threads_along_u;
    const u32 slots_u = std::max<u32>(across * N >> shift_u, 1);
    const u32 slots_v = std::max<u32>(down * N >> shift_v, 1);
    params.slots = slots_u * slots_v, params.pitch = variant.spans_v ? slots_u : slots_v;
    return params.slots * (1 + variant.clustered) <= kMaxAbsMaxSlots;
  }

  // Chooses the grid that covers the matrices with tiles. Returns false if it is too large.
  bool cover(const BlockQuantSpace& space, int u, int v) {
    const i64 tiles_u =
        ceil_div<i64>(space.size[u], groups_per_block * variant.threads_along_u * N);
    const i64 tiles_v =
        ceil_div<i64>(space.size[v], threads / variant.threads_along_u * cluster_size * N);
    const i64 count =
        space.elements() / space.size[0] / space.size[1] * tiles_u * tiles_v * cluster_size;
    if (count >= 1ll << 31) return false;
    blocks = count;
    params.size_u = space.size[u], params.size_v = space.size[v];
    params.cluster_size = Divider::by(cluster_size);
    params.tiles_u = Divider::by(tiles_u), params.tiles_v = Divider::by(tiles_v);
    params.matrices = Divider::by(space.rank > 2 ? space.size[2] : 1);
    return true;
  }

  void describe_operands(const BlockQuantSpace& space, int u, int v) {
    const auto plane = [&](const Operand& x) {
      const auto outer = [&](int d) { return d < space.rank ? x.stride[d] : 0; };
      return MatrixOperand{x.address, x.stride[u], x.stride[v], {outer(2), outer(3)}};
    };
    params.data = plane(space.operand[BlockQuantParams::kData]);
    params.scale = plane(space.operand[BlockQuantParams::kScale]);
    const MatrixOperand& x = params.input = plane(space.operand[BlockQuantParams::kInput]);
    for (int k = BlockQuantParams::kUniform; k < space.count; ++k) {
      if (space.operand[k].role == Role::position) params.position = plane(space.operand[k]);
      else params.uniform[k - BlockQuantParams::kUniform] = space.operand[k].address;
    }
    variant.swizzles = space.swizzles;
    variant.partial_packs = (space.size[0] | space.size[1]) % N != 0 ||
                            params.data.address % N != 0 ||
                            (x.address | x.v | x.matrix[0] | x.matrix[1]) % 16 != 0;
  }
};

}  // namespace torchops::detail::cuda
