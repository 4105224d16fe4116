// The flat, strided and tiled kernels, which run an elementwise functor over an iteration space.
// elementwise_plan.h chooses among them and the boxed kernel of boxes.cuh. A functor has the
// constants `operands`, `outputs` and `gpu_pack_size`, and is called with a cursor (cursors.cuh)
// for each pack, which is usually 16 bytes of the widest operand.
//
// The kernels' bodies take the block and thread indices as arguments, so that the tests can run
// them on the host.
#pragma once

#include "cursors.cuh"
#include "staging.cuh"

namespace torchops::detail::cuda {

// Each thread takes one pack. The threads after the last pack take one element of the head or tail.
template <class F>
TORCHOPS_INLINE void run_flat(const F& f, const FlatParams<F::operands>& flat, u32 block,
                              u32 thread) {
  constexpr int N = F::gpu_pack_size;
  const u64 pack = u64(block) * kThreads + thread;
  if (pack < flat.packs) return f(FlatCursor<N>{flat.address, flat.head + pack * N});
  const u64 single = pack - flat.packs;
  if (single < flat.head + flat.tail) {
    f(FlatCursor<1>{flat.address, single < flat.head ? single : single + flat.packs * N});
  }
}

template <class Traits, class F, class Params>
TORCHOPS_INLINE void run_strided(const F& f, const Params& strided, u32 block, u32 thread) {
  const u32 first = (block * kThreads + thread) * F::gpu_pack_size;
  if (first < strided.count) f(StridedCursor<F::gpu_pack_size, Traits, Params>(strided, first));
}

// One block's tile, for iteration spaces in which operands are contiguous along different
// dimensions. Packs lie along dimension 0, and the operands that are contiguous along dimension 1
// are staged in shared memory. The three steps are `copy<true>`, `compute` and `copy<false>`, with
// barriers between them.
template <class F, class Traits, class Params = StridedParamsOf<F, Traits>>
struct Tile {
  static constexpr int K = F::operands, N = F::gpu_pack_size;

  const Params& strided;
  const TileParams<K>& tile_params;
  u32 columns, rows;  // These are the tile's sizes, which are smaller at an edge.
  u64 origin[K];

  TORCHOPS_INLINE Tile(const Params& strided, const TileParams<K>& tile_params, u32 block)
      : strided(strided), tile_params(tile_params) {
    const Division across = strided.dim[0].divide(block),
                   down = strided.dim[1].divide(across.quotient);
    const u32 column = across.remainder * tile_params.width,
              row = down.remainder * tile_params.height.divisor;
    columns = min_of(tile_params.width, tile_params.columns - column);
    rows = min_of(tile_params.height.divisor, tile_params.rows - row);
    TORCHOPS_STATIC_FOR(k, K) {
      const auto& x = strided.operand[k];
      origin[k] = x.address + column * x.stride[0] + row * x.stride[1];
    }
    u32 rest = down.quotient;
    TORCHOPS_UNROLL_BY(1)
    for (int d = 2; d < (Traits::rank ? Traits::rank : strided.rank); ++d) {
      const Division divided = strided.dim[d].divide(rest);
      TORCHOPS_STATIC_FOR(k, K) origin[k] += divided.remainder * strided.operand[k].stride[d];
      rest = divided.quotient;
    }
  }

  template <int I>
  TORCHOPS_INLINE bool is_staged() const {
    if constexpr (Traits::access(I) == Access::unknown) return tile_params.operand[I].pitch != 0;
    else return Traits::access(I) == Access::staged;
  }

  // A staged tile starts as far past a 16-byte boundary as it does in global memory, so that copies
  // can be wide.
  template <int I>
  TORCHOPS_INLINE u32 shared_offset() const {
    return tile_params.operand[I].shared + u32(origin[I]) % 16;
  }

  // Copies the staged inputs to shared memory or, without `ToShared`, the staged outputs from it.
  template <bool ToShared, int I = 0>
  TORCHOPS_INLINE void copy(char* shared, u32 thread) const {
    if constexpr (I < K) {
      // Outputs are the first operands.
      if constexpr (ToShared == (I >= F::outputs)) {
        const auto& x = tile_params.operand[I];
        if (is_staged<I>()) {
          copy_runs<ToShared>({origin[I], strided.operand[I].stride[0], shared_offset<I>(), x.pitch,
                               columns, rows * x.size, x.gap, N},
                              shared, thread);
        }
      }
      copy<ToShared, I + 1>(shared, thread);
    }
  }

  // Eight neighbouring threads take packs of one row, which fills whole sectors of global memory;
  // the next eight take the next row, which spreads a warp over the banks of shared memory.
  TORCHOPS_INLINE void compute(const F& f, char* shared, u32 thread) const {
    const u32 items = ceil_div(columns, u32(8 * N)) * 8 * tile_params.height.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division divided = tile_params.height.divide(item / 8);
      const u32 column = (divided.quotient * 8 + item % 8) * N, row = divided.remainder;
      if (column >= columns || row >= rows) continue;
      const int valid = Traits::partial_packs ? min_of(columns - column, u32(N)) : N;
      f(TileCursor<N, Traits, Tile>{*this, shared, column, row, valid});
    }
  }
};

#ifdef __CUDACC__

template <class Traits, class F, class Params>
TORCHOPS_DEVICE void run_tile(const F& f, const Params& strided,
                              const TileParams<F::operands>& tile_params, u32 block) {
  const Tile<F, Traits, Params> tile(strided, tile_params, block);
  tile.template copy<true>(shared_memory(), threadIdx.x);
  wait_for_staging();
  tile.compute(f, shared_memory(), threadIdx.x);
  if (!tile_params.stages_outputs) return;
  __syncthreads();
  tile.template copy<false>(shared_memory(), threadIdx.x);
}

#define TORCHOPS_KERNEL __global__ void __launch_bounds__(::torchops::detail::cuda::kThreads)

template <class F>
TORCHOPS_KERNEL flat_kernel(TORCHOPS_GRID_CONSTANT F f,
                            TORCHOPS_GRID_CONSTANT FlatParams<F::operands> flat) {
  run_flat(f, flat, blockIdx.x, threadIdx.x);
}

template <class F, class Traits>
TORCHOPS_KERNEL strided_kernel(TORCHOPS_GRID_CONSTANT F f,
                               TORCHOPS_GRID_CONSTANT StridedParamsOf<F, Traits> strided) {
  run_strided<Traits>(f, strided, blockIdx.x, threadIdx.x);
}

template <class F, class Traits>
TORCHOPS_KERNEL tiled_kernel(TORCHOPS_GRID_CONSTANT F f,
                             TORCHOPS_GRID_CONSTANT StridedParamsOf<F, Traits> strided,
                             TORCHOPS_GRID_CONSTANT TileParams<F::operands> tile_params) {
  run_tile<Traits>(f, strided, tile_params, blockIdx.x);
}

#endif

}  // namespace torchops::detail::cuda
