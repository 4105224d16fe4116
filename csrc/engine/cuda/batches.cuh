// The GPU side of a batch: each block finds its loop, and takes an ordinary walk over it.
#pragma once

#include "../uses.h"
#include "walks.cuh"

namespace torchops::detail::cuda {

// A block's loop, and its number among the blocks of that loop.
struct Share {
  int entry;
  u32 block;
};

template <class Entry, int Bytes>
TORCHOPS_INLINE Share share_of(const Batch<Entry, Bytes>& batch, u32 block) {
  int low = 0, high = batch.count - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (block < batch.ends[middle]) high = middle;
    else low = middle + 1;
  }
  return {low, block - (low ? batch.ends[low - 1] : 0)};
}

// A block of a batch does the work of several, unless it takes a tile.

template <class Hints, class F, int K>
TORCHOPS_INLINE void shared_step(const F& f, const Flat<K>& flat, u32 block, u32 thread) {
  TORCHOPS_UNROLL_BY(1)
  for (int repeat = 0; repeat < kBatchRepeats; ++repeat)
    flat_step(f, flat, block * kBatchRepeats + repeat, thread);
}

template <class Hints, class F, int K, int Rank>
TORCHOPS_INLINE void shared_step(const F& f, const Nest<K, Rank>& nest, u32 block, u32 thread) {
  TORCHOPS_UNROLL_BY(1)
  for (int repeat = 0; repeat < kBatchRepeats; ++repeat)
    strided_step<Hints>(f, nest, block * kBatchRepeats + repeat, thread);
}

template <class F, class Entry>
TORCHOPS_INLINE void batch_step(const F& f, const Batch<Entry>& batch, u32 block, u32 thread) {
  const Share share = share_of(batch, block);
  shared_step<NoHints>(f, batch.entry[share.entry], share.block, thread);
}

// What remains of a generated functor F once its scalars are computed. The compiler would compute
// them again for each pack of a thread, if they hold a division or a math function.
template <class F, class Step>
struct Prepared : Step {
  static constexpr int operands = F::operands, outputs = F::outputs, gpu_lanes = F::gpu_lanes;
};

template <class F, class Step>
TORCHOPS_TEAM Prepared<F, Step> prepared(const F&, const Step& step) {
  return {step};
}

// The entry for a generated functor: a loop, and its own values for the functor's first slots.
// `Fetched` has a size for each. Unless that is 0, the slot holds the address of so many bytes.
template <class Geometry, int... Fetched>
struct Item {
  u64 number[sizeof...(Fetched)];
  Geometry geometry;

  template <class F>
  TORCHOPS_INLINE F own(F functor) const {
    int k = 0;
    ((functor.number[k] = value<Fetched>(number[k]), ++k), ...);
    return functor;
  }

 private:
  template <int Size>
  TORCHOPS_INLINE static u64 value(u64 slot) {
    if constexpr (Size == 0) return slot;
    else return *lone<const Unsigned<Size>>(slot);
  }
};

#ifdef __CUDACC__

template <class Hints, class F, int K, int Rank>
TORCHOPS_DEVICE void shared_step(const F& f, const Tiles<K, Rank>& tiles, u32 block, u32) {
  run_tile<Hints>(f, tiles.nest, tiles.tiling, block);
}

template <class Hints, class F, class Entry, int Bytes>
TORCHOPS_DEVICE void run_item(const F& f, const Batch<Entry, Bytes>& batch) {
  const Share share = share_of(batch, blockIdx.x);
  const Entry& item = batch.entry[share.entry];
  shared_step<Hints>(item.own(f).prepare(), item.geometry, share.block, threadIdx.x);
}

template <class F, class Entry>
TORCHOPS_KERNEL batch_kernel(TORCHOPS_ARGUMENT F f, TORCHOPS_ARGUMENT Batch<Entry> batch) {
  batch_step(f, batch, blockIdx.x, threadIdx.x);
}

#endif

}  // namespace torchops::detail::cuda
