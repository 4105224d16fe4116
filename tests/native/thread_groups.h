// Emulates the GPU's thread groups on the host. Each thread of a cluster is a coroutine that runs
// until it must wait for others, so a missing sync shows as a read of data that is not yet written.
#pragma once

#include <ucontext.h>

#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "emulation.h"

class HostThreadGroup {
 public:
  static u32 block_index() { return first_block_ + now_ / size(); }
  static u32 groups_per_block() { return groups_per_block_; }
  static u32 group_rank() { return now_ % size() / threads_; }
  static u32 num_threads() { return threads_; }
  static u32 thread_rank() { return now_ % threads_; }

  template <class T>
  static T shuffle_xor(T value, int mask) {
    std::memcpy(&fibers_[now_].offered, &value, sizeof(T));
    sync_warp();
    std::memcpy(&value, &fibers_[now_ ^ mask].offered, sizeof(T));
    sync_warp();
    return value;
  }

  static void scheduling_barrier() {}
  static void sync_warp() { sync(warps_[now_ / 32], 32); }
  static void sync_block() { sync(blocks_[now_ / size()], size()); }
  static void sync_cluster() { sync(cluster_, fibers_.size()); }
  static void cluster_arrive() { ++arrived_; }
  static void cluster_wait() {
    wait_until([] { return arrived_ == fibers_.size(); });
  }

  template <int Words>
  static u64* shared() {
    auto& words = shared_[now_ / size()];
    if (words.empty()) words.assign(Words, ~0ull);
    return words.data();
  }

  static u64* dynamic_shared() { return dynamic_[now_ / size()].data(); }
  static u64 load_remote(const u64* slot, u32 block_rank) {
    ::expect(!fibers_.at(block_rank * size()).is_done, "a block that has exited is read");
    return dynamic_[block_rank].at(slot - dynamic_shared());
  }

  static void atomic_max(u32* slot, u32 value) { *slot = std::max(*slot, value); }
  static void atomic_max(u32* slot, u32 value, u32 block_rank) {
    const auto words = [](u32 block) { return reinterpret_cast<u32*>(shared_.at(block).data()); };
    atomic_max(words(block_rank) + (slot - words(now_ / size())), value);
  }

  static void mbarrier_init(u64* mbarrier) { mbarriers_[mbarrier] = {}; }
  static void mbarrier_arrive_expect(u64* mbarrier, u32 words) {
    mbarriers_.at(mbarrier).is_expected = true;
    count(mbarrier, words);
  }
  static void mbarrier_wait(u64* mbarrier, u32 parity) {
    wait_until([&phase = mbarriers_.at(mbarrier).phase, parity] { return phase % 2 != parity; });
  }
  static void store_remote(u64* slot, u64* mbarrier, u32 block_rank, u64 word) {
    ::expect(arrived_ == fibers_.size(), "a block that has not begun is written to");
    const u64* own = shared_[now_ / size()].data();
    shared_.at(block_rank).at(slot - own) = word;
    count(&shared_[block_rank].at(mbarrier - own), -1);
  }

  static void launch(u32 blocks, u32 threads, u32 groups_per_block, u32 cluster,
                     std::function<void()> body, u32 shared_bytes = 0) {
    threads_ = threads, groups_per_block_ = groups_per_block, body_ = body;
    ::expect(blocks % cluster == 0, "the grid");
    const size_t count = size() * cluster;
    const std::unique_ptr<char[]> stacks(new char[count * kStack]);
    for (first_block_ = 0; first_block_ < blocks; first_block_ += cluster) {
      fibers_.assign(count, {}), warps_.assign(ceil_div<size_t>(count, 32), {}),
          blocks_.assign(cluster, {});
      shared_.assign(cluster, {}), cluster_ = {}, arrived_ = 0, mbarriers_.clear();
      dynamic_.assign(cluster, std::vector<u64>(shared_bytes / 8, ~0ull));
      for (size_t f = 0; f < count; ++f) {
        ucontext_t& context = fibers_[f].context;
        getcontext(&context);
        context.uc_stack.ss_sp = &stacks[f * kStack], context.uc_stack.ss_size = kStack;
        context.uc_link = &main_;
        makecontext(&context, [] { body_(), fibers_[now_].is_done = true; }, 0);
      }
      // Each warp runs as far ahead as the barriers allow before the next one moves.
      for (bool moved = true; std::exchange(moved, false);) {
        for (u32 warp = 0; warp < warps_.size(); ++warp) {
          while (run_warp(warp)) moved = true;
        }
      }
      for (const Fiber& fiber : fibers_) ::expect(fiber.is_done, "a thread waits for ever");
    }
  }

 private:
  struct Fiber {
    ucontext_t context;
    u64 offered;
    bool is_done;
    std::function<bool()> may_run;
  };
  struct Mbarrier {
    int missing;
    bool is_expected;
    u32 phase;
  };
  struct Barrier {
    u32 arrived, round;
  };
  static constexpr size_t kStack = 48 << 10;

  static u32 size() { return threads_ * groups_per_block_; }

  static bool run_warp(u32 warp) {
    bool moved = false;
    for (now_ = 32 * warp; now_ < std::min<size_t>(32 * warp + 32, fibers_.size()); ++now_) {
      Fiber& fiber = fibers_[now_];
      if (fiber.is_done || (fiber.may_run && !fiber.may_run())) continue;
      swapcontext(&main_, &fiber.context);
      moved = true;
    }
    return moved;
  }

  static void wait_until(std::function<bool()> condition) {
    if (condition()) return;
    fibers_[now_].may_run = condition;
    swapcontext(&fibers_[now_].context, &main_);
  }

  static void count(u64* at, int words) {
    Mbarrier& mbarrier = mbarriers_.at(at);
    if ((mbarrier.missing += words) == 0 && mbarrier.is_expected)
      mbarrier = {0, false, mbarrier.phase + 1};
  }

  static void sync(Barrier& barrier, u32 members) {
    const u32 round = barrier.round;
    if (++barrier.arrived == members) barrier = {0, round + 1};
    wait_until([&barrier, round] { return barrier.round != round; });
  }

  static inline u32 threads_, groups_per_block_, first_block_, now_, arrived_;
  static inline std::function<void()> body_;
  static inline std::vector<Fiber> fibers_;
  static inline std::vector<Barrier> warps_, blocks_;
  static inline Barrier cluster_;
  static inline std::vector<std::vector<u64>> shared_, dynamic_;
  static inline std::map<u64*, Mbarrier> mbarriers_;
  static inline ucontext_t main_;
};
