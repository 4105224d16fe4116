// The all-reduce of the row kernel: it merges one value from each thread of a row, in a fixed
// order, and gives every thread the result.
//
// Each warp first reduces with warp shuffles. If the row has several warps, each writes its result
// to a slot in shared memory (in a cluster, to that slot in every block). Every warp then reads all
// the slots, and reduces them with warp shuffles again.
#pragma once

#include "../row_functor.h"
#include "params.h"

namespace torchops::detail::cuda {

// Slots are 64-bit words, which hold a value of any type by its bits.
template <class T>
TORCHOPS_INLINE u64 word_of(T value) {
  return bit_cast<Unsigned<sizeof(T)>>(value);
}

template <class T>
TORCHOPS_INLINE T from_word(u64 word) {
  return bit_cast<T>(Unsigned<sizeof(T)>(word));
}

// One reduction in one thread. Terms are added to `running`, and an all-reduce leaves the result in
// `value`.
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

// `GroupThreads` is the number of threads in a thread group, or kRuntimeGroupSize. In a cluster,
// the constructor arrives at the cluster's barrier, and the wait is put off until it is needed.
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

  // Reduces over the thread group or, with `WholeRow`, over all the blocks of its cluster.
  template <bool WholeRow, class... Accumulators>
  TORCHOPS_COLLECTIVE void all_reduce(Accumulators&... accumulators) {
    constexpr bool across_cluster = Clustered && WholeRow;
    warp_reduce(accumulators...);
    if constexpr (GroupThreads == kRuntimeGroupSize) {
      // Calls alternate between two buffers, so that one barrier for each call is enough: no warp
      // can reach the call after next until every warp has read this call's slots.
      static_assert(sizeof...(Accumulators) <= kMaxReductionsAtOnce);
      u64* const buffer = buffers() + (buffer_index_ ^= 1) * kMaxReductionsAtOnce * slots;
      const u32 warps = ThreadGroup::num_threads() / 32, lane = ThreadGroup::thread_rank() % 32;
      // A buffer is [reduction][slot]. `slot` starts one reduction early, because the fold
      // expressions advance it before each use.
      u64* slot = buffer + ThreadGroup::thread_rank() / 32 - slots;
      if constexpr (across_cluster) {
        cluster_wait();
        slot += block_rank_ * warps;
        // Two mbarriers alternate too, so that words which a faster block sends for the next call
        // are not counted for this one. Call n waits for phase n / 2 of mbarrier n % 2.
        u64* const mbarrier = mbarriers() + cluster_reductions_ % 2;
        if (ThreadGroup::thread_rank() == 0)
          ThreadGroup::mbarrier_arrive_expect(mbarrier,
                                              sizeof...(Accumulators) * cluster_size_ * warps);
        // Lane b of each warp sends the warp's results to block b, its own block included.
        if (lane < cluster_size_)
          (ThreadGroup::store_remote(slot += slots, mbarrier, lane, word_of(accumulators.running)),
           ...);
        ThreadGroup::mbarrier_wait(mbarrier, cluster_reductions_++ / 2 % 2);
      } else {
        // An mbarrier orders only what is sent through it, so plain stores need a barrier after an
        // earlier reduction over the cluster.
        if constexpr (Clustered) ThreadGroup::sync_block();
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

  // Returns when every thread of the thread group, or of its cluster, has come this far.
  TORCHOPS_COLLECTIVE void sync() {
    if constexpr (Clustered) cluster_wait(), ThreadGroup::sync_cluster();
    else if constexpr (GroupThreads == kRuntimeGroupSize) ThreadGroup::sync_block();
    else ThreadGroup::sync_warp();
  }

 private:
  // A reduction has one slot for each warp that can share a row.
  static constexpr int slots = kMaxGroupThreads / 32 * (Clustered ? kMaxClusterSize : 1);
  static constexpr int words = 2 * kMaxReductionsAtOnce * slots;

  TORCHOPS_COLLECTIVE static u64* buffers() { return ThreadGroup::template shared<words + 2>(); }
  TORCHOPS_COLLECTIVE static u64* mbarriers() { return buffers() + words; }

  // This is a butterfly reduction, after which every lane has the result.
  template <class... Accumulators>
  TORCHOPS_COLLECTIVE static void warp_reduce(Accumulators&... accumulators) {
    TORCHOPS_UNROLL
    for (int mask = min_of(GroupThreads, 32) / 2; mask > 0; mask /= 2)
      (accumulators.add(ThreadGroup::shuffle_xor(accumulators.running, mask)), ...);
  }

  // Restarts the accumulator with this lane's share of the slots, which is every 32nd.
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

  // Waits, the first time only, until every block has started and initialised its mbarriers.
  TORCHOPS_COLLECTIVE void cluster_wait() {
    if (!cluster_started_) ThreadGroup::cluster_wait();
    cluster_started_ = true;
  }

  u32 block_rank_, cluster_size_, buffer_index_ = 0, cluster_reductions_ = 0;
  bool cluster_started_ = false;
};

// The all-reduce of a transposed kernel, in which a row's threads are in different warps. Every
// thread writes its value to shared memory, and then merges those of its row in order.
template <class ThreadGroup>
class TransposedReducer {
 public:
  TORCHOPS_COLLECTIVE TransposedReducer(u32, u32) {}

  template <bool WholeRow, class... Accumulators>
  TORCHOPS_COLLECTIVE void all_reduce(Accumulators&... accumulators) {
    if (ThreadGroup::num_threads() > 1) (reduce(accumulators), ...);
    ((accumulators.value = accumulators.running), ...);
  }

  TORCHOPS_COLLECTIVE void sync() { ThreadGroup::sync_block(); }

 private:
  template <class Accumulator>
  TORCHOPS_COLLECTIVE void reduce(Accumulator& accumulator) {
    using T = decltype(accumulator.running);
    // Calls alternate between two buffers, as those of GroupReducer do.
    u64* const buffer = ThreadGroup::template shared<2 * kMaxGroupThreads>() +
                        (buffer_index_ ^= 1) * kMaxGroupThreads;
    T* const slots = reinterpret_cast<T*>(buffer) + ThreadGroup::group_rank();
    const u32 rows = ThreadGroup::groups_per_block();
    slots[ThreadGroup::thread_rank() * rows] = accumulator.running;
    ThreadGroup::sync_block();
    accumulator.running = slots[0];
    for (u32 t = 1; t < ThreadGroup::num_threads(); ++t) accumulator.add(slots[t * rows]);
  }

  u32 buffer_index_ = 0;
};

}  // namespace torchops::detail::cuda
