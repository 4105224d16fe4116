// The thread indices, warp shuffles, barriers and cluster instructions that the row,
// block-quantisation and final-reduction kernels use. Those take this struct as a template
// parameter, so that the tests can replace it with an emulation on the host.
//
// A thread group is the threads of a block that have the same threadIdx.y.
#pragma once

#include "../../numeric/pack.h"

namespace torchops::detail::cuda {

struct ThreadGroup {
  TORCHOPS_DEVICE static u32 block_index() { return blockIdx.x; }
  TORCHOPS_DEVICE static u32 groups_per_block() { return blockDim.y; }
  TORCHOPS_DEVICE static u32 group_rank() { return threadIdx.y; }
  TORCHOPS_DEVICE static u32 num_threads() { return blockDim.x; }
  TORCHOPS_DEVICE static u32 thread_rank() { return threadIdx.x; }

  // Returns the value of the lane whose index is this lane's XOR `mask`. The whole warp must call
  // it.
  template <class T>
  TORCHOPS_DEVICE static T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
  }

  TORCHOPS_DEVICE static void sync_warp() { __syncwarp(); }
  TORCHOPS_DEVICE static void sync_block() { __syncthreads(); }

  // Keeps ptxas from moving loads past this point. It moves them past __syncwarp, but not past
  // `pmevent`, which only signals a performance-monitor event.
  TORCHOPS_DEVICE static void scheduling_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

  // Returns static shared memory. All the calls with the same `Words` get the same array.
  template <int Words>
  TORCHOPS_DEVICE static u64* shared() {
    __shared__ u64 words[Words];
    return words;
  }

  TORCHOPS_DEVICE static u64* dynamic_shared() {
    extern __shared__ __align__(16) u64 torchops_shared_words[];
    return torchops_shared_words;
  }

  TORCHOPS_DEVICE static void atomic_max(u32* slot, u32 value) { atomicMax(slot, value); }

  // Clusters need compute capability 9.0. The planners choose none on earlier GPUs.

  // Arrives at the cluster's barrier without ordering memory. After the matching cluster_wait,
  // every block of the cluster has started, so that its shared memory may be written.
  TORCHOPS_DEVICE static void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  TORCHOPS_DEVICE static void cluster_wait() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }
  // This barrier has release and acquire semantics, for all the threads of the cluster.
  TORCHOPS_DEVICE static void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
    cluster_wait();
  }

  // Reads `slot` in the shared memory of the cluster's block `block_rank`.
  TORCHOPS_DEVICE static u64 load_remote(const u64* slot, u32 block_rank) {
    u64 word;
    asm volatile("ld.shared::cluster.u64 %0, [%1];"
                 : "=l"(word)
                 : "r"(remote_address(slot, block_rank)));
    return word;
  }

  // Applies an atomic max to `slot` in the shared memory of the cluster's block `block_rank`.
  TORCHOPS_DEVICE static void atomic_max(u32* slot, u32 value, u32 block_rank) {
    asm volatile("red.relaxed.cluster.shared::cluster.max.u32 [%0], %1;" ::"r"(
                     remote_address(slot, block_rank)),
                 "r"(value)
                 : "memory");
  }

  // Initialises an mbarrier, which counts the bytes that the cluster's blocks write here with
  // store_remote. Each of its phases completes when one thread has arrived and all the bytes that
  // it expects have landed. Unlike sync_cluster, this does not wait for stores to global memory,
  // and leaves the L1 cache as it is.
  TORCHOPS_DEVICE static void mbarrier_init(u64* mbarrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(mbarrier))
                 : "memory");
  }
  // Makes the phase's one arrival, and expects `words` 8-byte words.
  TORCHOPS_DEVICE static void mbarrier_arrive_expect(u64* mbarrier, u32 words) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
        "r"(8 * words)
        : "memory");
  }
  // Waits for a phase to complete. `parity` is the number of earlier phases, modulo 2.
  TORCHOPS_DEVICE static void mbarrier_wait(u64* mbarrier, u32 parity) {
    for (u32 is_complete = 0; !is_complete;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(is_complete)
          : "r"(shared_address(mbarrier)), "r"(parity)
          : "memory");
    }
  }
  // Writes `word` asynchronously to `slot` in the cluster's block `block_rank`, and counts its
  // bytes on that block's `mbarrier`.
  TORCHOPS_DEVICE static void store_remote(u64* slot, u64* mbarrier, u32 block_rank, u64 word) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     remote_address(slot, block_rank)),
                 "l"(word), "r"(remote_address(mbarrier, block_rank))
                 : "memory");
  }

 private:
  TORCHOPS_DEVICE static u32 shared_address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }
  // Maps an address in this block's shared memory to the same place in block `block_rank`.
  TORCHOPS_DEVICE static u32 remote_address(const void* shared, u32 block_rank) {
    u32 address = shared_address(shared);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block_rank));
    return address;
  }
};

}  // namespace torchops::detail::cuda
