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

  // The assembler moves no load past a profiler's event, as it does past __syncwarp.
  TORCHOPS_DEVICE static void start_loads() { asm volatile("pmevent 0;" ::: "memory"); }

  template <int Words>
  TORCHOPS_DEVICE static u64* shared() {
    __shared__ u64 words[Words];
    return words;
  }

  // Makes a word of shared memory at least `value`.
  TORCHOPS_DEVICE static void raise(u32* slot, u32 value) { atomicMax(slot, value); }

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

  TORCHOPS_DEVICE static void raise(u32* slot, u32 value, u32 part) {
    asm volatile("red.relaxed.cluster.shared::cluster.max.u32 [%0], %1;" ::"r"(remote(slot, part)),
                 "r"(value)
                 : "memory");
  }

  // A gate counts the words that other blocks send. Unlike meet_cluster, it does not wait for the
  // stores to global memory, and leaves the L1 cache as it is.
  TORCHOPS_DEVICE static void make_gate(u64* gate) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(local(gate))
        : "memory");
  }
  TORCHOPS_DEVICE static void expect(u64* gate, u32 words) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(local(gate)),
                 "r"(8 * words)
                 : "memory");
  }
  // `parity` is that of how often the gate has opened before.
  TORCHOPS_DEVICE static void await(u64* gate, u32 parity) {
    for (u32 is_open = 0; !is_open;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(is_open)
          : "r"(local(gate)), "r"(parity)
          : "memory");
    }
  }
  // Writes `word` to the place that `slot` has in the cluster's block `part`.
  TORCHOPS_DEVICE static void send(u64* slot, u64* gate, u32 part, u64 word) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     remote(slot, part)),
                 "l"(word), "r"(remote(gate, part))
                 : "memory");
  }

 private:
  TORCHOPS_DEVICE static u32 local(void* shared) { return __cvta_generic_to_shared(shared); }
  TORCHOPS_DEVICE static u32 remote(void* shared, u32 part) {
    u32 address = local(shared);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(part));
    return address;
  }
};

}  // namespace torchops::detail::cuda
