// Vectorised loads and stores of global memory at any alignment, which the cursors use. None
// touches a byte outside its range. Like all the GPU indexing, this also compiles for the host,
// where the tests run it.
#pragma once

#include "../../numeric/pack.h"
#include "tuning.h"

namespace torchops::detail::cuda {

// Makes a pointer that the compiler knows to be in the global state space.
template <class T>
TORCHOPS_INLINE T* global_pointer(u64 address) {
#if TORCHOPS_ARCH
  return static_cast<T*>(__cvta_global_to_generic(address));
#else
  return reinterpret_cast<T*>(address);
#endif
}

// Returns `address`, but hides its origin from the compiler. CUDA 13.0's optimiser may never finish
// if it sees the address of a single value become a pointer, such as a bare kernel argument or the
// address of a quantisation block's scale.
TORCHOPS_INLINE u64 optimisation_barrier(u64 address) {
#if TORCHOPS_ARCH
  asm("mov.b64 %0, %0;" : "+l"(address));
#endif
  return address;
}

// Makes a pointer to a single value, rather than to an operand's packs. Such a pointer needs the
// optimisation barrier.
template <class T>
TORCHOPS_INLINE T* scalar_pointer(u64 address) {
  return global_pointer<T>(optimisation_barrier(address));
}

// Returns the low 32 bits of `high:low >> shift`, for a shift below 32.
TORCHOPS_INLINE u32 funnel_shift(u32 low, u32 high, u32 shift) {
#if TORCHOPS_ARCH
  return __funnelshift_r(low, high, shift);
#else
  return u32((u64(high) << 32 | low) >> shift);
#endif
}

// Untyped bytes, held as whole registers. Branches that load in different ways all give this type.
// Small elements then stay packed, and no instruction after the branch has to wait for the load.
template <int Bytes>
using Raw = Pack<Unsigned<min_of(Bytes, 4)>, max_of(Bytes / 4, 1)>;

// One load or store instruction moves a Vector.
template <int Bytes>
struct alignas(Bytes) Vector {
  Raw<Bytes> raw;
};

template <int Unit, int Bytes>
TORCHOPS_INLINE Raw<Bytes> load_units(u64 address) {
  Pack<Vector<Unit>, Bytes / Unit> units;
  TORCHOPS_STATIC_FOR(u, Bytes / Unit) units[u] = global_pointer<const Vector<Unit>>(address)[u];
  return bit_cast<Raw<Bytes>>(units);
}

template <int Unit, int Bytes>
TORCHOPS_INLINE void store_units(u64 address, const Raw<Bytes>& raw) {
  const auto units = bit_cast<Pack<Vector<Unit>, Bytes / Unit>>(raw);
  TORCHOPS_STATIC_FOR(u, Bytes / Unit) {
#if TORCHOPS_ARCH
    // The stores are inline PTX, since otherwise the compiler may merge them with the path for
    // misaligned stores.
    const auto& word = units[u].raw;
    if constexpr (Unit == 16) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address + u * Unit),
                   "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
                   : "memory");
    } else if constexpr (Unit == 8) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address + u * Unit), "r"(word[0]),
                   "r"(word[1])
                   : "memory");
    } else
#endif
      global_pointer<Vector<Unit>>(address)[u] = units[u];
  }
}

// Loads `Bytes` adjacent bytes from an address that is a multiple of `Size`.
template <int Size, int Bytes>
TORCHOPS_INLINE Raw<Bytes> load_adjacent(u64 address) {
  constexpr int widest = min_of(Bytes, 16);
  if (widest == Size || address % widest == 0) return load_units<widest, Bytes>(address);
  if constexpr (Size >= 4 || Bytes <= 4) {
    return load_units<Size, Bytes>(address);
  } else {
    // Load aligned words, and shift them into place. The partial words at the two ends are loaded
    // element by element, so as to stay in range. They share one register: its low `skew` bytes
    // come from the end of the range, and the others from the start.
    constexpr int words = Bytes / 4;
    const u32 skew = address % 4;
    const u64 base = address - skew;
    Pack<u32, words + 1> word;
    word[0] = 0;
    TORCHOPS_STATIC_FOR(e, 4 / Size) {
      const u32 byte = e * Size;
      word[0] |= u32(*global_pointer<const Unsigned<Size>>(base + byte + (byte < skew ? Bytes : 0)))
                 << 8 * byte;
    }
    TORCHOPS_STATIC_FOR(w, words - 1) word[w + 1] = global_pointer<const u32>(base)[w + 1];
    word[words] = word[0];
    Raw<Bytes> raw;
    TORCHOPS_STATIC_FOR(w, words) raw[w] = funnel_shift(word[w], word[w + 1], 8 * skew);
    return raw;
  }
}

// Stores `Bytes` adjacent bytes at an address that is a multiple of `Size`.
template <int Size, int Bytes>
TORCHOPS_INLINE void store_adjacent(u64 address, const Raw<Bytes>& raw) {
  constexpr int widest = min_of(Bytes, 16);
  if (widest == Size || address % widest == 0) store_units<widest, Bytes>(address, raw);
  else if (Size < 4 && Bytes > 4 && address % 4 == 0)
    store_units<min_of(Bytes, 4), Bytes>(address, raw);
  else store_units<Size, Bytes>(address, raw);
}

}  // namespace torchops::detail::cuda
