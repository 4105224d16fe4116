// The GPU side of the elementwise engine: the walks that run a functor over a loop. A functor has
// `operands`, `outputs` and `gpu_lanes` constants and is called with a cursor (see cursors.cuh).
//
// A thread handles one pack, usually 16 bytes of the widest operand.
// Each step takes its block and thread as arguments, so that tests can run it on the host.
#pragma once

#include "cursors.cuh"
#include "staging.cuh"

namespace torchops::detail::cuda {

template <class F>
TORCHOPS_INLINE void flat_step(const F& f, const Flat<F::operands>& flat, u32 block, u32 thread) {
  constexpr int N = F::gpu_lanes;
  const u64 pack = u64(block) * kThreads + thread;
  if (pack < flat.packs) return f(FlatCursor<N>{flat.address, flat.head + pack * N});
  const u64 single = pack - flat.packs;
  if (single < flat.head + flat.tail) {
    f(FlatCursor<1>{flat.address, single < flat.head ? single : single + flat.packs * N});
  }
}

template <class Hints, class F, class NestType>
TORCHOPS_INLINE void strided_step(const F& f, const NestType& nest, u32 block, u32 thread) {
  const u32 first = (block * kThreads + thread) * F::gpu_lanes;
  if (first < nest.count) f(StridedCursor<F::gpu_lanes, Hints, NestType>(nest, first));
}

// One block's tile, for loops in which operands are contiguous along different dimensions. Those
// that are contiguous along the rows pass through shared memory. The three steps are `copy<true>`,
// `compute` and `copy<false>`, with a barrier between them.
template <class F, class Hints, class NestType = NestOf<F, Hints>>
struct Tile {
  static constexpr int K = F::operands, N = F::gpu_lanes;

  const NestType& nest;
  const Tiling<K>& tiling;
  u32 columns, rows;
  u64 origin[K];

  TORCHOPS_INLINE Tile(const NestType& nest, const Tiling<K>& tiling, u32 block)
      : nest(nest), tiling(tiling) {
    const Division across = nest.dim[0].divide(block), down = nest.dim[1].divide(across.quotient);
    const u32 column = across.remainder * tiling.width,
              row = down.remainder * tiling.height.divisor;
    columns = lesser(tiling.width, tiling.columns - column);
    rows = lesser(tiling.height.divisor, tiling.rows - row);
    TORCHOPS_EACH_LANE(k, K) {
      const auto& x = nest.operand[k];
      origin[k] = x.address + column * x.stride[0] + row * x.stride[1];
    }
    u32 rest = down.quotient;
    TORCHOPS_UNROLL_BY(1)
    for (int d = 2; d < (Hints::rank ? Hints::rank : nest.rank); ++d) {
      const Division place = nest.dim[d].divide(rest);
      TORCHOPS_EACH_LANE(k, K) origin[k] += place.remainder * nest.operand[k].stride[d];
      rest = place.quotient;
    }
  }

  template <int I>
  TORCHOPS_INLINE bool is_staged() const {
    if constexpr (Hints::access(I) == Access::unknown) return tiling.operand[I].pitch != 0;
    else return Hints::access(I) == Access::staged;
  }

  // As far past a 16-byte boundary as the operand itself, so that copies can be wide.
  template <int I>
  TORCHOPS_INLINE u32 shared_offset() const {
    return tiling.operand[I].shared + u32(origin[I]) % 16;
  }

  template <bool Inward, int I = 0>
  TORCHOPS_INLINE void copy(char* shared, u32 thread) const {
    if constexpr (I < K) {
      // Outputs are the first operands.
      if constexpr (Inward == (I >= F::outputs)) {
        const auto& x = tiling.operand[I];
        if (is_staged<I>()) {
          copy_runs<Inward>({origin[I], nest.operand[I].stride[0], shared_offset<I>(), x.pitch,
                             columns, rows * x.size, x.gap, N},
                            shared, thread);
        }
      }
      copy<Inward, I + 1>(shared, thread);
    }
  }

  // Eight neighbouring threads take packs of one row, which fills whole sectors of global memory;
  // the next eight take the next row, which spreads a warp over the banks of shared memory.
  TORCHOPS_INLINE void compute(const F& f, char* shared, u32 thread) const {
    const u32 items = ceil_div(columns, u32(8 * N)) * 8 * tiling.height.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division place = tiling.height.divide(item / 8);
      const u32 column = (place.quotient * 8 + item % 8) * N, row = place.remainder;
      if (column >= columns || row >= rows) continue;
      const int valid = Hints::ragged ? lesser(columns - column, u32(N)) : N;
      f(TileCursor<N, Hints, Tile>{*this, shared, column, row, valid});
    }
  }
};

#ifdef __CUDACC__

template <class Hints, class F, class NestType>
TORCHOPS_DEVICE void run_tile(const F& f, const NestType& nest, const Tiling<F::operands>& tiling,
                              u32 block) {
  const Tile<F, Hints, NestType> tile(nest, tiling, block);
  tile.template copy<true>(shared_memory(), threadIdx.x);
  await_staging();
  tile.compute(f, shared_memory(), threadIdx.x);
  if (!tiling.stages_outputs) return;
  __syncthreads();
  tile.template copy<false>(shared_memory(), threadIdx.x);
}

#define TORCHOPS_KERNEL __global__ void __launch_bounds__(::torchops::detail::cuda::kThreads)

template <class F>
TORCHOPS_KERNEL flat_kernel(TORCHOPS_ARGUMENT F f, TORCHOPS_ARGUMENT Flat<F::operands> flat) {
  flat_step(f, flat, blockIdx.x, threadIdx.x);
}

template <class F, class Hints>
TORCHOPS_KERNEL strided_kernel(TORCHOPS_ARGUMENT F f, TORCHOPS_ARGUMENT NestOf<F, Hints> nest) {
  strided_step<Hints>(f, nest, blockIdx.x, threadIdx.x);
}

template <class F, class Hints>
TORCHOPS_KERNEL tiled_kernel(TORCHOPS_ARGUMENT F f, TORCHOPS_ARGUMENT NestOf<F, Hints> nest,
                             TORCHOPS_ARGUMENT Tiling<F::operands> tiling) {
  run_tile<Hints>(f, nest, tiling, blockIdx.x);
}

#endif

}  // namespace torchops::detail::cuda
