// The cursors of the flat, strided and tiled kernels (elementwise.cuh). A functor loads and stores
// one pack of operand K through a cursor, and so need not know any layout. docs/architecture.md
// lists what a cursor gives and what a functor must do.
#pragma once

#include "global_memory.cuh"
#include "params.h"

namespace torchops::detail::cuda {

// The N elements from index `first` on, of operands that are all contiguous.
template <int N>
struct FlatCursor {
  static constexpr int pack_size = N;

  const u64* address;
  u64 first;

  template <class T, int K>
  TORCHOPS_INLINE Pack<T, N> load() const {
    return bit_cast<Pack<T, N>>(
        load_adjacent<sizeof(T), sizeof(T) * N>(address[K] + first * sizeof(T)));
  }

  template <int K, class T>
  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    store_adjacent<sizeof(T), sizeof(T) * N>(address[K] + first * sizeof(T),
                                             bit_cast<Raw<sizeof(T) * N>>(values));
  }

  template <int K>
  TORCHOPS_INLINE Pack<u64, N> positions() const {
    Pack<u64, N> result;
    TORCHOPS_STATIC_FOR(e, N) result[e] = address[K] + first + e;
    return result;
  }
};

// The addresses of one operand's pack, whose elements are `step` bytes apart. Elements from `split`
// on lie in the next row, which adds `jump` bytes to their addresses. Elements from `valid` on do
// not exist: they load element 0, and are not stored.
template <int N, Access Known>
struct PackAddress {
  u64 address;
  i64 step, jump;
  int split, valid;

  TORCHOPS_INLINE bool is_whole_in_one_row() const { return valid == N && jump == 0; }

  TORCHOPS_INLINE bool is_uniform() const {
    if constexpr (Known == Access::unknown) return step == 0 && jump == 0;
    return Known == Access::uniform || (Known == Access::broadcast && jump == 0);
  }

  TORCHOPS_INLINE bool is_adjacent(int size) const {
    const bool known = Known == Access::adjacent || Known == Access::dense;
    return (Known == Access::unknown ? step == size : known) && is_whole_in_one_row();
  }

  TORCHOPS_INLINE u64 at(int e) const {
    return e < valid ? address + e * step + (e < split ? 0 : jump) : address;
  }

  template <int Size>
  TORCHOPS_INLINE Raw<Size * N> load() const {
    using U = Unsigned<Size>;
    if (is_adjacent(Size)) return load_adjacent<Size, Size * N>(address);
    if (is_uniform()) return bit_cast<Raw<Size * N>>(repeat<N>(*global_pointer<const U>(address)));
    Pack<U, N> values;
    TORCHOPS_STATIC_FOR(e, N) values[e] = *global_pointer<const U>(at(e));
    return bit_cast<Raw<Size * N>>(values);
  }

  template <class T>
  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    constexpr int bytes = sizeof(T) * N;
    if (is_adjacent(sizeof(T)))
      return store_adjacent<sizeof(T), bytes>(address, bit_cast<Raw<bytes>>(values));
    TORCHOPS_STATIC_FOR(e, N) {
      if (e < valid)
        *global_pointer<Unsigned<sizeof(T)>>(at(e)) = bit_cast<Unsigned<sizeof(T)>>(values[e]);
    }
  }

  // If the whole pack is one element in memory, loads that element and returns true.
  template <class T>
  TORCHOPS_INLINE bool load_if_uniform(T& value) const {
    if (is_uniform()) value = *global_pointer<const T>(address);
    return is_uniform();
  }

  TORCHOPS_INLINE Pack<u64, N> positions() const {
    Pack<u64, N> result;
    if (is_adjacent(1)) {
      TORCHOPS_STATIC_FOR(e, N) result[e] = address + e;
    } else {
      TORCHOPS_STATIC_FOR(e, N) result[e] = at(e);
    }
    return result;
  }
};

// A pack of consecutive indices of a StridedParams. Packs continue across the ends of rows, so a
// dense output gets aligned stores whatever its shape. Addresses are computed on use, which saves
// registers and skips the operands that a functor does not touch.
template <int N, class Traits, class Params>
struct StridedCursor {
  static constexpr int pack_size = N;

  const Params& strided;
  u32 first;
  int split = N, valid = N;

  TORCHOPS_INLINE StridedCursor(const Params& strided, u32 first) : strided(strided), first(first) {
    if constexpr (Traits::partial_packs) {
      split = valid = min_of(min_of(strided.count - first, strided.row), u32(N));
      if (rank() > 1)
        split = min_of(u32(valid), strided.row - strided.dim[0].divide(first).remainder);
    }
  }

  template <class T, int K>
  TORCHOPS_INLINE Pack<T, N> load() const {
    return bit_cast<Pack<T, N>>(locate<K>().template load<sizeof(T)>());
  }

  template <int K, class T>
  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    locate<K>().store(values);
  }

  template <int K, class T>
  TORCHOPS_INLINE bool load_if_uniform(T& value) const {
    return locate<K>().load_if_uniform(value);
  }

  template <int K>
  TORCHOPS_INLINE Pack<u64, N> positions() const {
    return locate<K>().positions();
  }

  template <int K>
  TORCHOPS_INLINE u64 immediate() const {
    return strided.operand[K].address;
  }

 private:
  TORCHOPS_INLINE int rank() const {
    if constexpr (Traits::rank != 0) return Traits::rank;
    else return sizeof(strided.dim) == sizeof(Divider) ? 1 : strided.rank;
  }

  template <int K>
  TORCHOPS_INLINE u64 address_of(u32 index) const {
    const auto& x = strided.operand[K];
    u64 address = x.address;
    if (Traits::access(K) == Access::uniform) return optimisation_barrier(address);
    if (Traits::access(K) == Access::dense) return address + index * x.stride[0];
    [[maybe_unused]] constexpr int unrolled = Traits::max_rank < 8 ? Traits::max_rank : 1;
    TORCHOPS_UNROLL_BY(unrolled)
    for (int d = 0; d < Traits::max_rank; ++d) {
      if (d == rank() - 1) return address + index * x.stride[d];
      const Division divided = strided.dim[d].divide(index);
      address += divided.remainder * x.stride[d];
      index = divided.quotient;
    }
    __builtin_unreachable();
  }

  template <int K>
  TORCHOPS_INLINE PackAddress<N, Traits::access(K)> locate() const {
    const u64 address = address_of<K>(first);
    const i64 step = strided.operand[K].stride[0];
    const bool crosses = Traits::access(K) != Access::dense && split < valid;
    const i64 jump = crosses ? address_of<K>(first + split) - address - split * step : 0;
    return {address, step, jump, split, valid};
  }
};

// A pack within a tile. Staged operands are in shared memory, column after column. That memory has
// room for whole packs, so elements past the tile's edge need no check: they are never copied out.
template <int N, class Traits, class Tile>
struct TileCursor {
  static constexpr int pack_size = N;

  const Tile& tile;
  char* shared;
  u32 column, row;
  int valid;

  template <class T, int K>
  TORCHOPS_INLINE Pack<T, N> load() const {
    if (!tile.template is_staged<K>())
      return bit_cast<Pack<T, N>>(locate<K>().template load<sizeof(T)>());
    Pack<T, N> values;
    TORCHOPS_STATIC_FOR(e, N) values[e] = *staged<T, K>(e);
    return values;
  }

  template <int K, class T>
  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    if (!tile.template is_staged<K>()) return locate<K>().store(values);
    TORCHOPS_STATIC_FOR(e, N) *staged<T, K>(e) = values[e];
  }

  template <int K, class T>
  TORCHOPS_INLINE bool load_if_uniform(T& value) const {
    return locate<K>().load_if_uniform(value);
  }

  template <int K>
  TORCHOPS_INLINE Pack<u64, N> positions() const {
    return locate<K>().positions();
  }

  template <int K>
  TORCHOPS_INLINE u64 immediate() const {
    return tile.strided.operand[K].address;
  }

 private:
  template <class T, int K>
  TORCHOPS_INLINE T* staged(int e) const {
    const u32 pitch = tile.tile_params.operand[K].pitch, gap = tile.tile_params.operand[K].gap;
    const u32 first =
        tile.template shared_offset<K>() + column * pitch + column / N * gap + row * u32(sizeof(T));
    return reinterpret_cast<T*>(shared + (first + e * pitch));
  }

  template <int K>
  TORCHOPS_INLINE PackAddress<N, Traits::access(K)> locate() const {
    const i64* stride = tile.strided.operand[K].stride;
    return {tile.origin[K] + column * stride[0] + row * stride[1], stride[0], 0, N, valid};
  }
};

}  // namespace torchops::detail::cuda
