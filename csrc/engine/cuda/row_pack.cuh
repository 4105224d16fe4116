// Loads and stores one thread's pack of a row in global memory, for row_cursor.cuh and
// block_quant.cuh.
//
// A pack is usually adjacent elements, moved by vector instructions. In a row kernel with
// `partial_packs`, rows need not be whole packs, and so can start at any alignment. There the packs
// of a warp are interleaved: with W lanes, lane l has elements l, l + W, l + 2W and so on. Each
// element is then moved singly, but the warp's accesses still coalesce.
#pragma once

#include "../access.h"
#include "global_memory.cuh"
#include "params.h"

namespace torchops::detail::cuda {

// `ReadOnly` loads through the read-only data cache (__ldg). It is for data that the kernel never
// writes and that the next row reads again.
template <bool ReadOnly, int Bytes>
TORCHOPS_INLINE Raw<Bytes> load_aligned(u64 address) {
  constexpr int unit = min_of(Bytes, 16);
#if TORCHOPS_ARCH
  if constexpr (ReadOnly) {
    using Unit = Conditional<unit == 16, uint4, Unsigned<min_of(unit, 8)>>;
    Pack<Unit, Bytes / unit> units;
    TORCHOPS_STATIC_FOR(u, Bytes / unit) units[u] = __ldg(global_pointer<const Unit>(address) + u);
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

// The location of one pack. `remaining` counts the columns from its first element to the end of the
// row, and is positive. `Spacing` is 0 for a pack of consecutive columns that is always whole.
// Otherwise the pack is bounds-checked, and its elements lie `Spacing` columns apart.
template <class T, int N, int Spacing, Access How, bool ReadOnly = false>
struct RowPack {
  static constexpr int bytes = N * sizeof(T), spacing = max_of(Spacing, 1);
  static constexpr bool partial_packs = Spacing != 0;
  static constexpr bool is_adjacent = How == Access::adjacent || How == Access::aligned;
  using Registers = Conditional<is_adjacent && Spacing <= 1, Raw<bytes>, Pack<T, N>>;

  u64 address;
  i64 column_stride;
  int remaining;

  TORCHOPS_INLINE bool has(int e) const {
    return !partial_packs || e == 0 || e * spacing < remaining;
  }
  TORCHOPS_INLINE u64 address_of(int e) const { return address + e * spacing * column_stride; }

  TORCHOPS_INLINE Registers load() const {
    if constexpr (How == Access::broadcast) {
      return repeat<N>(element(0));
    } else if constexpr (!is_adjacent || Spacing > 1) {
      return load_each();
    } else if constexpr (How == Access::aligned && !partial_packs) {
      return load_aligned<ReadOnly, bytes>(address);
    } else {
      if (!has(N - 1)) return bit_cast<Registers>(load_each());
      return load_adjacent<sizeof(T), bytes>(address);
    }
  }

  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    if (!is_adjacent || Spacing > 1 || !has(N - 1)) {
      TORCHOPS_STATIC_FOR(e, N) {
        if (has(e)) *global_pointer<T>(address_of(e)) = values[e];
      }
    } else if constexpr (How == Access::aligned && !partial_packs) {
      store_units<min_of(bytes, 16), bytes>(address, bit_cast<Raw<bytes>>(values));
    } else {
      store_adjacent<sizeof(T), bytes>(address, bit_cast<Raw<bytes>>(values));
    }
  }

 private:
  TORCHOPS_INLINE Pack<T, N> load_each() const {
    Pack<T, N> values;
    TORCHOPS_STATIC_FOR(e, N) values[e] = has(e) ? element(e) : T{};
    return values;
  }

  TORCHOPS_INLINE T element(int e) const {
    return bit_cast<T>(load_aligned<ReadOnly, sizeof(T)>(address_of(e)));
  }
};

}  // namespace torchops::detail::cuda
