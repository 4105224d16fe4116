// The GPU's teams on the host. Each thread of a cluster is a coroutine that runs until it must wait
// for others, so one that reads too early finds what is not there yet.
#pragma once

#include <ucontext.h>

#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "emulation.h"

class HostTeam {
 public:
  static u32 block() { return first_block_ + now_ / size(); }
  static u32 teams() { return teams_; }
  static u32 team() { return now_ % size() / threads_; }
  static u32 threads() { return threads_; }
  static u32 thread() { return now_ % threads_; }

  template <class T>
  static T exchange(T value, int mask) {
    std::memcpy(&fibers_[now_].offered, &value, sizeof(T));
    meet_warp();
    std::memcpy(&value, &fibers_[now_ ^ mask].offered, sizeof(T));
    meet_warp();
    return value;
  }

  static void start_loads() {}
  static void meet_warp() { meet(warps_[now_ / 32], 32); }
  static void meet_block() { meet(blocks_[now_ / size()], size()); }
  static void meet_cluster() { meet(cluster_, fibers_.size()); }
  static void announce() { ++announced_; }
  static void await_cluster() {
    wait_until([] { return announced_ == fibers_.size(); });
  }

  template <int Words>
  static u64* shared() {
    auto& words = shared_[now_ / size()];
    if (words.empty()) words.assign(Words, ~0ull);
    return words.data();
  }

  static void raise(u32* slot, u32 value) { *slot = std::max(*slot, value); }
  static void raise(u32* slot, u32 value, u32 part) {
    const auto words = [](u32 block) { return reinterpret_cast<u32*>(shared_.at(block).data()); };
    raise(words(part) + (slot - words(now_ / size())), value);
  }

  static void make_gate(u64* gate) { gates_[gate] = {}; }
  static void expect(u64* gate, u32 words) {
    gates_.at(gate).is_expected = true;
    count(gate, words);
  }
  static void await(u64* gate, u32 parity) {
    wait_until([&opened = gates_.at(gate).opened, parity] { return opened % 2 != parity; });
  }
  static void send(u64* slot, u64* gate, u32 part, u64 word) {
    ::expect(announced_ == fibers_.size(), "a block that has not begun is written to");
    const u64* own = shared_[now_ / size()].data();
    shared_.at(part).at(slot - own) = word;
    count(&shared_[part].at(gate - own), -1);
  }

  static void launch(u32 blocks, u32 threads, u32 teams, u32 cluster, std::function<void()> body) {
    threads_ = threads, teams_ = teams, body_ = body;
    ::expect(blocks % cluster == 0, "the grid");
    const size_t count = size() * cluster;
    const std::unique_ptr<char[]> stacks(new char[count * kStack]);
    for (first_block_ = 0; first_block_ < blocks; first_block_ += cluster) {
      fibers_.assign(count, {}), warps_.assign(ceil_div<size_t>(count, 32), {}),
          blocks_.assign(cluster, {});
      shared_.assign(cluster, {}), cluster_ = {}, announced_ = 0, gates_.clear();
      for (size_t f = 0; f < count; ++f) {
        ucontext_t& context = fibers_[f].context;
        getcontext(&context);
        context.uc_stack.ss_sp = &stacks[f * kStack], context.uc_stack.ss_size = kStack;
        context.uc_link = &main_;
        makecontext(&context, [] { body_(), fibers_[now_].is_done = true; }, 0);
      }
      // A warp gets as far ahead as the barriers allow, before the next one moves.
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
  struct Gate {
    int missing;
    bool is_expected;
    u32 opened;
  };
  struct Barrier {
    u32 arrived, round;
  };
  static constexpr size_t kStack = 48 << 10;

  static u32 size() { return threads_ * teams_; }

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
    Gate& gate = gates_.at(at);
    if ((gate.missing += words) == 0 && gate.is_expected) gate = {0, false, gate.opened + 1};
  }

  static void meet(Barrier& barrier, u32 members) {
    const u32 round = barrier.round;
    if (++barrier.arrived == members) barrier = {0, round + 1};
    wait_until([&barrier, round] { return barrier.round != round; });
  }

  static inline u32 threads_, teams_, first_block_, now_, announced_;
  static inline std::function<void()> body_;
  static inline std::vector<Fiber> fibers_;
  static inline std::vector<Barrier> warps_, blocks_;
  static inline Barrier cluster_;
  static inline std::vector<std::vector<u64>> shared_;
  static inline std::map<u64*, Gate> gates_;
  static inline ucontext_t main_;
};
