// What the threads that share a row do together. The tests put a stand-in in its place.
#pragma once

#include "../../numeric/pack.h"

namespace torchops::detail::cuda {

struct Team {
  TORCHOPS_DEVICE static u32 block() { return blockIdx.x; }
  TORCHOPS_DEVICE static u32 teams() { return blockDim.y; }  // in the block
  TORCHOPS_DEVICE static u32 team() { return threadIdx.y; }
  TORCHOPS_DEVICE static u32 threads() { return blockDim.x; }
  TORCHOPS_DEVICE static u32 thread() { return threadIdx.x; }

  // The value of the thread whose number differs from this one's in the bits of `mask`.
  template <class T>
  TORCHOPS_DEVICE static T exchange(T value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
  }

  TORCHOPS_DEVICE static void meet_warp() { __syncwarp(); }
  TORCHOPS_DEVICE static void meet_block() { __syncthreads(); }

  template <int Words>
  TORCHOPS_DEVICE static u64* shared() {
    __shared__ u64 words[Words];
    return words;
  }

  // Clusters came with compute capability 9.0, and are not planned for earlier GPUs.

  // Says that this block runs, and so has shared memory that others may write.
  TORCHOPS_DEVICE static void announce() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  TORCHOPS_DEVICE static void await_cluster() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }
  TORCHOPS_DEVICE static void meet_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    await_cluster();
  }

  // Writes `word` to the place that `slot` has in the cluster's block `part`.
  TORCHOPS_DEVICE static void send(u64* slot, u32 part, u64 word) {
    u32 address = __cvta_generic_to_shared(slot);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(part));
    asm volatile("st.shared::cluster.u64 [%0], %1;" ::"r"(address), "l"(word) : "memory");
  }
};

}  // namespace torchops::detail::cuda
