// What the threads that share a row do together. The tests put a stand-in in its place.
#pragma once

#include "../../numeric/pack.h"

namespace torchops::detail::cuda {

struct ThreadGroup {
  TORCHOPS_DEVICE static u32 block_index() { return blockIdx.x; }
  TORCHOPS_DEVICE static u32 groups_per_block() { return blockDim.y; }
  TORCHOPS_DEVICE static u32 group_rank() { return threadIdx.y; }
  TORCHOPS_DEVICE static u32 num_threads() { return blockDim.x; }
  TORCHOPS_DEVICE static u32 thread_rank() { return threadIdx.x; }

  // The value of the thread whose number differs from this one's in the bits of `mask`.
  template <class T>
  TORCHOPS_DEVICE static T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
  }

  TORCHOPS_DEVICE static void sync_warp() { __syncwarp(); }
  TORCHOPS_DEVICE static void sync_block() { __syncthreads(); }

  // The assembler moves no load past a profiler's event, as it does past __syncwarp.
  TORCHOPS_DEVICE static void scheduling_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

  template <int Words>
  TORCHOPS_DEVICE static u64* shared() {
    __shared__ u64 words[Words];
    return words;
  }

  // Makes a word of shared memory at least `value`.
  TORCHOPS_DEVICE static void atomic_max(u32* slot, u32 value) { atomicMax(slot, value); }

  // Clusters came with compute capability 9.0, and are not planned for earlier GPUs.

  // Says that this block runs, and so has shared memory that others may write.
  TORCHOPS_DEVICE static void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  TORCHOPS_DEVICE static void cluster_wait() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }
  TORCHOPS_DEVICE static void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    cluster_wait();
  }

  TORCHOPS_DEVICE static void atomic_max(u32* slot, u32 value, u32 block_rank) {
    asm volatile("red.relaxed.cluster.shared::cluster.max.u32 [%0], %1;" ::"r"(
                     remote_address(slot, block_rank)),
                 "r"(value)
                 : "memory");
  }

  // An mbarrier counts the words that other blocks send. Unlike sync_cluster, it does not wait for
  // the stores to global memory, and leaves the L1 cache as it is.
  TORCHOPS_DEVICE static void mbarrier_init(u64* mbarrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(mbarrier))
                 : "memory");
  }
  TORCHOPS_DEVICE static void mbarrier_arrive_expect(u64* mbarrier, u32 words) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
        "r"(8 * words)
        : "memory");
  }
  // `parity` is that of how often the mbarrier has completed before.
  TORCHOPS_DEVICE static void mbarrier_wait(u64* mbarrier, u32 parity) {
    for (u32 is_complete = 0; !is_complete;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(is_complete)
          : "r"(shared_address(mbarrier)), "r"(parity)
          : "memory");
    }
  }
  // Writes `word` to the place that `slot` has in the cluster's block `block_rank`.
  TORCHOPS_DEVICE static void store_remote(u64* slot, u64* mbarrier, u32 block_rank, u64 word) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     remote_address(slot, block_rank)),
                 "l"(word), "r"(remote_address(mbarrier, block_rank))
                 : "memory");
  }

 private:
  TORCHOPS_DEVICE static u32 shared_address(void* shared) {
    return __cvta_generic_to_shared(shared);
  }
  TORCHOPS_DEVICE static u32 remote_address(void* shared, u32 block_rank) {
    u32 address = shared_address(shared);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block_rank));
    return address;
  }
};

}  // namespace torchops::detail::cuda
