// Defines Pack, the few consecutive elements that one GPU thread or one CPU step handles together.
#pragma once

#include "isa.h"
#include "scalar.h"

// Loops over a pack's elements, where no iteration reads what another writes. Without `ivdep`, g++
// tests for aliasing at run time, and so keeps the packs on the stack. The public header runs a
// user's functor, for which that cannot be promised; it is compiled without TORCHOPS_X86_FEATURES.
#if defined(TORCHOPS_X86_FEATURES) && !defined(__clang__)
#define TORCHOPS_STATIC_FOR(e, N) _Pragma("GCC ivdep") for (int e = 0; e < (N); ++e)
#else
#define TORCHOPS_STATIC_FOR(e, N) TORCHOPS_UNROLL for (int e = 0; e < (N); ++e)
#endif

// CPU kernels view tensor memory as packs, so Pack is exempt from strict aliasing.
#ifdef __CUDACC__
#define TORCHOPS_MAY_ALIAS
#else
#define TORCHOPS_MAY_ALIAS __attribute__((may_alias))
#endif

namespace torchops::detail {

inline namespace TORCHOPS_ISA {

template <class T, int N>
struct TORCHOPS_MAY_ALIAS Pack {
  T element[N];

#ifdef TORCHOPS_X86_FEATURES
  // Packs are copied in whole registers. g++ would use 16-byte moves, which cannot be
  // store-forwarded to the wider load that follows.
  TORCHOPS_INLINE Pack() {}
  TORCHOPS_INLINE Pack(const Pack& other) { *this = other; }
  TORCHOPS_INLINE Pack& operator=(const Pack& other) {
    constexpr int bytes = min_of<int>(sizeof(element), Isa::bytes), step = bytes / sizeof(T);
#pragma GCC unroll 8
    for (int e = 0; e < N; e += step)
      TORCHOPS_VEC_AT(u8, bytes, element + e) = TORCHOPS_VEC_AT(u8, bytes, other.element + e);
    return *this;
  }
#endif

  TORCHOPS_INLINE T& operator[](int e) { return element[e]; }
  TORCHOPS_INLINE const T& operator[](int e) const { return element[e]; }
};

template <int N, class T>
TORCHOPS_INLINE Pack<T, N> repeat(T value) {
  Pack<T, N> pack;
  TORCHOPS_STATIC_FOR(e, N) pack[e] = value;
  return pack;
}

template <class To, class From, int N>
TORCHOPS_INLINE Pack<To, N> convert_elements(const Pack<From, N>& x) {
  Pack<To, N> y;
  TORCHOPS_STATIC_FOR(e, N) y[e] = convert<To>(x[e]);
  return y;
}

// Reinterprets a pack's bits as another type of the same size.
template <class To, class From, int N>
#ifdef __CUDACC__
TORCHOPS_INLINE Pack<To, N> view_as(const Pack<From, N>& pack) {
  return bit_cast<Pack<To, N>>(pack);
}
#else
TORCHOPS_INLINE const Pack<To, N>& view_as(const Pack<From, N>& pack) {
  return reinterpret_cast<const Pack<To, N>&>(pack);
}
#endif

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
