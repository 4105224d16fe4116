// The kernels that run a batch, which is many iteration spaces in one launch (batch_plan.h). Each
// block looks up its iteration space, and runs the body of an elementwise kernel over it.
#pragma once

#include "../row_functor.h"
#include "elementwise.cuh"

namespace torchops::detail::cuda {

// A block's iteration space, and its number among the blocks of that iteration space.
struct BatchPosition {
  int entry;
  u32 block;
};

template <class Entry, int Bytes>
TORCHOPS_INLINE BatchPosition locate_in_batch(const Batch<Entry, Bytes>& batch, u32 block) {
  int low = 0, high = batch.count - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (block < batch.ends[middle]) high = middle;
    else low = middle + 1;
  }
  return {low, block - (low ? batch.ends[low - 1] : 0)};
}

// A block of a flat or strided batch does the work of kBatchRepeats ordinary blocks.

template <class Traits, class F, int K>
TORCHOPS_INLINE void run_batch_entry(const F& f, const FlatParams<K>& flat, u32 block, u32 thread) {
  TORCHOPS_UNROLL_BY(1)
  for (int repeat = 0; repeat < kBatchRepeats; ++repeat)
    run_flat(f, flat, block * kBatchRepeats + repeat, thread);
}

template <class Traits, class F, int K, int Rank>
TORCHOPS_INLINE void run_batch_entry(const F& f, const StridedParams<K, Rank>& strided, u32 block,
                                     u32 thread) {
  TORCHOPS_UNROLL_BY(1)
  for (int repeat = 0; repeat < kBatchRepeats; ++repeat)
    run_strided<Traits>(f, strided, block * kBatchRepeats + repeat, thread);
}

template <class F, class Entry>
TORCHOPS_INLINE void run_batch(const F& f, const Batch<Entry>& batch, u32 block, u32 thread) {
  const BatchPosition position = locate_in_batch(batch, block);
  run_batch_entry<GenericTraits>(f, batch.entry[position.entry], position.block, thread);
}

// A generated functor F whose scalars have been computed in advance. Otherwise the compiler would
// compute them again for each of a thread's packs, if they involve a division or a math function.
template <class F, class Body>
struct Prepared : Body {
  static constexpr int operands = F::operands, outputs = F::outputs,
                       gpu_pack_size = F::gpu_pack_size;
};

template <class F, class Body>
TORCHOPS_COLLECTIVE Prepared<F, Body> prepared(const F&, const Body& body) {
  return {body};
}

// The batch entry for a generated functor: an iteration space, and its own values for the functor's
// first slots (its 8-byte numbers). `IndirectSizes` has a size for each slot. If that is 0, the
// slot holds the value; otherwise it holds the address of a value of that many bytes.
template <class Params, int... IndirectSizes>
struct Item {
  u64 number[sizeof...(IndirectSizes)];
  Params params;

  // Returns a copy of the functor with this item's numbers in it.
  template <class F>
  TORCHOPS_INLINE F bind(F functor) const {
    int k = 0;
    ((functor.number[k] = value<IndirectSizes>(number[k]), ++k), ...);
    return functor;
  }

 private:
  template <int Size>
  TORCHOPS_INLINE static u64 value(u64 slot) {
    if constexpr (Size == 0) return slot;
    else return *scalar_pointer<const Unsigned<Size>>(slot);
  }
};

#ifdef __CUDACC__

template <class Traits, class F, int K, int Rank>
TORCHOPS_DEVICE void run_batch_entry(const F& f, const TiledEntry<K, Rank>& tiles, u32 block, u32) {
  run_tile<Traits>(f, tiles.strided, tiles.tile_params, block);
}

template <class Traits, class F, class Entry, int Bytes>
TORCHOPS_DEVICE void run_item(const F& f, const Batch<Entry, Bytes>& batch) {
  const BatchPosition position = locate_in_batch(batch, blockIdx.x);
  const Entry& item = batch.entry[position.entry];
  run_batch_entry<Traits>(item.bind(f).prepare(), item.params, position.block, threadIdx.x);
}

template <class F, class Entry>
TORCHOPS_KERNEL batch_kernel(TORCHOPS_GRID_CONSTANT F f,
                             TORCHOPS_GRID_CONSTANT Batch<Entry> batch) {
  run_batch(f, batch, blockIdx.x, threadIdx.x);
}

#endif

}  // namespace torchops::detail::cuda
