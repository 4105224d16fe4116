// Merges one value from each thread of a team, in a fixed order, and gives all of them the result.
#pragma once

#include "../uses.h"
#include "geometry.h"

namespace torchops::detail::cuda {

template <class T>
TORCHOPS_INLINE u64 word_of(T value) {
  return bit_cast<Unsigned<sizeof(T)>>(value);
}

template <class T>
TORCHOPS_INLINE T from_word(u64 word) {
  return bit_cast<T>(Unsigned<sizeof(T)>(word));
}

template <class Rule, class Running>
struct Total {
  Running running = Rule::neutral();
  typename Rule::Type value;

  TORCHOPS_INLINE static auto neutral() { return Rule::neutral(); }
  TORCHOPS_INLINE void add(Running term) { running = Rule::merge(running, term); }
  template <class T, int N>
  TORCHOPS_INLINE void add(const Pack<T, N>& terms) {
    add(halved<Rule, 1>(terms)[0]);
  }
};

// `Width` is the team's threads, or kWarps.
template <class Team, int Width, bool Clustered>
class Combiner {
 public:
  TORCHOPS_TEAM Combiner(u32 part, u32 parts) : part_(part), parts_(parts) {
    if constexpr (Clustered) {
      if (Team::thread() < 2) Team::make_gate(gates() + Team::thread());
      Team::meet_warp(), Team::announce();
    }
  }

  // With `WholeRow`, over all the blocks of a cluster.
  template <bool WholeRow, class... Totals>
  TORCHOPS_TEAM void combine(Totals&... totals) {
    constexpr bool remote = Clustered && WholeRow;
    merge_warp(totals...);
    if constexpr (Width == kWarps) {
      // Two buffers take turns, so that one barrier is enough.
      static_assert(sizeof...(Totals) <= kCombinedAtOnce);
      u64* const buffer = buffers() + (turn_ ^= 1) * kCombinedAtOnce * slots;
      const u32 warps = Team::threads() / 32, lane = Team::thread() % 32;
      u64* slot = buffer + Team::thread() / 32 - slots;
      if constexpr (remote) {
        await_cluster();
        slot += part_ * warps;
        u64* const gate = gates() + sent_ % 2;
        if (Team::thread() == 0) Team::expect(gate, sizeof...(Totals) * parts_ * warps);
        if (lane < parts_) (Team::send(slot += slots, gate, lane, word_of(totals.running)), ...);
        Team::await(gate, sent_++ / 2 % 2);
      } else {
        if constexpr (Clustered) Team::meet_block();  // a gate orders only what is sent through it
        if (lane == 0) ((*(slot += slots) = word_of(totals.running)), ...);
        Team::meet_block();
      }
      slot = buffer - slots;
      (gather(totals, slot += slots, lane, remote ? parts_ * warps : warps), ...);
      merge_warp(totals...);
    }
    ((totals.value = totals.running), ...);
  }

  // Returns when every thread of the team has come this far.
  TORCHOPS_TEAM void meet() {
    if constexpr (Clustered) await_cluster(), Team::meet_cluster();
    else if constexpr (Width == kWarps) Team::meet_block();
    else Team::meet_warp();
  }

 private:
  static constexpr int slots = kMostTeamThreads / 32 * (Clustered ? kMostCluster : 1);
  static constexpr int words = 2 * kCombinedAtOnce * slots;

  TORCHOPS_TEAM static u64* buffers() { return Team::template shared<words + 2>(); }
  TORCHOPS_TEAM static u64* gates() { return buffers() + words; }

  template <class... Totals>
  TORCHOPS_TEAM static void merge_warp(Totals&... totals) {
    TORCHOPS_UNROLL
    for (int mask = lesser(Width, 32) / 2; mask > 0; mask /= 2)
      (totals.add(Team::exchange(totals.running, mask)), ...);
  }

  template <class Total>
  TORCHOPS_TEAM static void gather(Total& total, const u64* terms, u32 lane, u32 count) {
    using T = decltype(total.running);
    total.running = Total::neutral();
    TORCHOPS_EACH_LANE(round, ceil_div(slots, 32)) {
      const u32 at = round * 32 + lane;
      if (at < count) total.add(from_word<T>(terms[at]));
    }
  }

  TORCHOPS_TEAM void await_cluster() {
    if (!all_run_) Team::await_cluster();
    all_run_ = true;
  }

  u32 part_, parts_, turn_ = 0, sent_ = 0;
  bool all_run_ = false;
};

}  // namespace torchops::detail::cuda
