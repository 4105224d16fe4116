// Merges one value from each thread of a thread group, in a fixed order, and gives all of them the
// result.
#pragma once

#include "../row_functor.h"
#include "params.h"

namespace torchops::detail::cuda {

template <class T>
TORCHOPS_INLINE u64 word_of(T value) {
  return bit_cast<Unsigned<sizeof(T)>>(value);
}

template <class T>
TORCHOPS_INLINE T from_word(u64 word) {
  return bit_cast<T>(Unsigned<sizeof(T)>(word));
}

template <class ReduceOp, class Running>
struct Accumulator {
  Running running = ReduceOp::identity();
  typename ReduceOp::Type value;

  TORCHOPS_INLINE static auto identity() { return ReduceOp::identity(); }
  TORCHOPS_INLINE void add(Running term) { running = ReduceOp::merge(running, term); }
  template <class T, int N>
  TORCHOPS_INLINE void add(const Pack<T, N>& terms) {
    add(tree_reduce<ReduceOp, 1>(terms)[0]);
  }
};

// `GroupThreads` is the thread group's threads, or kWholeBlock.
template <class ThreadGroup, int GroupThreads, bool Clustered>
class GroupReducer {
 public:
  TORCHOPS_COLLECTIVE GroupReducer(u32 block_rank, u32 cluster_size)
      : block_rank_(block_rank), cluster_size_(cluster_size) {
    if constexpr (Clustered) {
      if (ThreadGroup::thread_rank() < 2)
        ThreadGroup::mbarrier_init(mbarriers() + ThreadGroup::thread_rank());
      ThreadGroup::sync_warp(), ThreadGroup::cluster_arrive();
    }
  }

  // With `WholeRow`, over all the blocks of a cluster.
  template <bool WholeRow, class... Accumulators>
  TORCHOPS_COLLECTIVE void all_reduce(Accumulators&... accumulators) {
    constexpr bool across_cluster = Clustered && WholeRow;
    warp_reduce(accumulators...);
    if constexpr (GroupThreads == kWholeBlock) {
      // Two buffers take turns, so that one barrier is enough.
      static_assert(sizeof...(Accumulators) <= kMaxReductionsAtOnce);
      u64* const buffer = buffers() + (buffer_index_ ^= 1) * kMaxReductionsAtOnce * slots;
      const u32 warps = ThreadGroup::num_threads() / 32, lane = ThreadGroup::thread_rank() % 32;
      u64* slot = buffer + ThreadGroup::thread_rank() / 32 - slots;
      if constexpr (across_cluster) {
        cluster_wait();
        slot += block_rank_ * warps;
        u64* const mbarrier = mbarriers() + cluster_reductions_ % 2;
        if (ThreadGroup::thread_rank() == 0)
          ThreadGroup::mbarrier_arrive_expect(mbarrier,
                                              sizeof...(Accumulators) * cluster_size_ * warps);
        if (lane < cluster_size_)
          (ThreadGroup::store_remote(slot += slots, mbarrier, lane, word_of(accumulators.running)),
           ...);
        ThreadGroup::mbarrier_wait(mbarrier, cluster_reductions_++ / 2 % 2);
      } else {
        if constexpr (Clustered)
          ThreadGroup::sync_block();  // an mbarrier orders only what is sent through it
        if (lane == 0) ((*(slot += slots) = word_of(accumulators.running)), ...);
        ThreadGroup::sync_block();
      }
      slot = buffer - slots;
      (reduce_slots(accumulators, slot += slots, lane,
                    across_cluster ? cluster_size_ * warps : warps),
       ...);
      warp_reduce(accumulators...);
    }
    ((accumulators.value = accumulators.running), ...);
  }

  // Returns when every thread of the thread group has come this far.
  TORCHOPS_COLLECTIVE void sync() {
    if constexpr (Clustered) cluster_wait(), ThreadGroup::sync_cluster();
    else if constexpr (GroupThreads == kWholeBlock) ThreadGroup::sync_block();
    else ThreadGroup::sync_warp();
  }

 private:
  static constexpr int slots = kMaxGroupThreads / 32 * (Clustered ? kMaxClusterSize : 1);
  static constexpr int words = 2 * kMaxReductionsAtOnce * slots;

  TORCHOPS_COLLECTIVE static u64* buffers() { return ThreadGroup::template shared<words + 2>(); }
  TORCHOPS_COLLECTIVE static u64* mbarriers() { return buffers() + words; }

  template <class... Accumulators>
  TORCHOPS_COLLECTIVE static void warp_reduce(Accumulators&... accumulators) {
    TORCHOPS_UNROLL
    for (int mask = min_of(GroupThreads, 32) / 2; mask > 0; mask /= 2)
      (accumulators.add(ThreadGroup::shuffle_xor(accumulators.running, mask)), ...);
  }

  template <class Accumulator>
  TORCHOPS_COLLECTIVE static void reduce_slots(Accumulator& accumulator, const u64* terms, u32 lane,
                                               u32 count) {
    using T = decltype(accumulator.running);
    accumulator.running = Accumulator::identity();
    TORCHOPS_STATIC_FOR(round, ceil_div(slots, 32)) {
      const u32 at = round * 32 + lane;
      if (at < count) accumulator.add(from_word<T>(terms[at]));
    }
  }

  TORCHOPS_COLLECTIVE void cluster_wait() {
    if (!cluster_started_) ThreadGroup::cluster_wait();
    cluster_started_ = true;
  }

  u32 block_rank_, cluster_size_, buffer_index_ = 0, cluster_reductions_ = 0;
  bool cluster_started_ = false;
};

}  // namespace torchops::detail::cuda
