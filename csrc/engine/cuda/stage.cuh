// Where a worker's next row waits in shared memory. A thread reads only what it asked for itself,
// so no barrier is needed. RowLaunch counts the same bytes.
#pragma once

#include "../uses.h"
#include "access.cuh"
#include "geometry.h"

namespace torchops::detail::cuda {

template <class F, class Hints, class Team>
class Stage {
  template <int K>
  using UseOf = At<K, typename F::Uses>;

  // Of 16 bytes, in one pack.
  template <int K>
  TORCHOPS_INLINE static constexpr int units() {
    const bool may = Hints::stages && UseOf<K>::is_read && !Hints::is_common(K);
    const int bytes = Hints::lanes * sizeof(typename UseOf<K>::Type);
    return may && Hints::access(K) == Access::aligned ? bytes / 16 : 0;
  }

  template <int K>
  TORCHOPS_INLINE static constexpr int units_before() {
    if constexpr (K == 0) return 0;
    else return units_before<K - 1>() + Hints::packs * units<K - 1>();
  }

  template <int K>
  TORCHOPS_TEAM static Vector<16>* unit(int p, int u) {
    const u32 t = Team::team() * Team::threads() + Team::thread();
    const u32 own = t / 32 * 32 * units_before<F::operands>() + t % 32;
    return Team::stage() + own + 32 * (units_before<K>() + p * units<K>() + u);
  }

 public:
  template <int K>
  TORCHOPS_INLINE static constexpr bool has() {
    return units<K>() > 0;
  }

  template <int K>
  TORCHOPS_TEAM static void ask_for(int p, u64 address) {
    TORCHOPS_EACH_LANE(u, units<K>()) Team::copy_later(unit<K>(p, u), address + 16 * u);
  }

  template <int K>
  TORCHOPS_TEAM static auto load(int p) {
    Pack<Vector<16>, units<K>()> pack;
    TORCHOPS_EACH_LANE(u, units<K>()) pack[u] = *unit<K>(p, u);
    return bit_cast<Raw<sizeof(pack)>>(pack);
  }
};

}  // namespace torchops::detail::cuda
