// One thread's packs of a row, in global memory.
//
// A pack is adjacent elements. In a `ragged` kernel, whose rows need not be whole packs, its
// elements lie a warp apart instead, so that the warp's accesses are adjacent at any alignment.
#pragma once

#include "../access.h"
#include "access.cuh"
#include "geometry.h"

namespace torchops::detail::cuda {

// `Cached` is for what nothing writes and the next row reads again.
template <bool Cached, int Bytes>
TORCHOPS_INLINE Raw<Bytes> load_aligned(u64 address) {
  constexpr int unit = lesser(Bytes, 16);
#if TORCHOPS_ARCH
  if constexpr (Cached) {
    using Unit = Choose<unit == 16, uint4, Unsigned<lesser(unit, 8)>>;
    Pack<Unit, Bytes / unit> units;
    TORCHOPS_EACH_LANE(u, Bytes / unit) units[u] = __ldg(global<const Unit>(address) + u);
    return bit_cast<Raw<Bytes>>(units);
  }
#endif
  return load_units<unit, Bytes>(address);
}

TORCHOPS_INLINE void prefetch_to_l2([[maybe_unused]] u64 address) {
#if TORCHOPS_ARCH
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// `left` counts the columns from a pack's first to the end of its row, and is positive.
// `Spacing` is 0 for a pack that is always whole; for any other, the columns between its lanes.
template <class T, int N, int Spacing, Access How, bool Cached = false>
struct PackAt {
  static constexpr int bytes = N * sizeof(T), spacing = greater(Spacing, 1);
  static constexpr bool ragged = Spacing != 0;
  static constexpr bool is_adjacent = How == Access::adjacent || How == Access::aligned;
  using Held = Choose<is_adjacent && Spacing <= 1, Raw<bytes>, Pack<T, N>>;

  u64 address;
  i64 step;
  int left;

  TORCHOPS_INLINE bool has(int e) const { return !ragged || e == 0 || e * spacing < left; }
  TORCHOPS_INLINE u64 lane(int e) const { return address + e * spacing * step; }

  TORCHOPS_INLINE Held load() const {
    if constexpr (How == Access::repeated) {
      return repeat<N>(element(0));
    } else if constexpr (!is_adjacent || Spacing > 1) {
      return load_each();
    } else if constexpr (How == Access::aligned && !ragged) {
      return load_aligned<Cached, bytes>(address);
    } else {
      if (!has(N - 1)) return bit_cast<Held>(load_each());
      return load_adjacent<sizeof(T), bytes>(address);
    }
  }

  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    if (!is_adjacent || Spacing > 1 || !has(N - 1)) {
      TORCHOPS_EACH_LANE(e, N) {
        if (has(e)) *global<T>(lane(e)) = values[e];
      }
    } else if constexpr (How == Access::aligned && !ragged) {
      store_units<lesser(bytes, 16), bytes>(address, bit_cast<Raw<bytes>>(values));
    } else {
      store_adjacent<sizeof(T), bytes>(address, bit_cast<Raw<bytes>>(values));
    }
  }

 private:
  TORCHOPS_INLINE Pack<T, N> load_each() const {
    Pack<T, N> values;
    TORCHOPS_EACH_LANE(e, N) values[e] = has(e) ? element(e) : T{};
    return values;
  }

  TORCHOPS_INLINE T element(int e) const {
    return bit_cast<T>(load_aligned<Cached, sizeof(T)>(lane(e)));
  }
};

}  // namespace torchops::detail::cuda
