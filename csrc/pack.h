// A pack is the few consecutive elements that one step of the engine handles.
#pragma once

#include "base.h"

#define TORCHOPS_EACH_LANE(e, N) TORCHOPS_UNROLL for (int e = 0; e < (N); ++e)

// CPU kernels view tensor memory as packs.
#ifdef __CUDACC__
#define TORCHOPS_MAY_ALIAS
#else
#define TORCHOPS_MAY_ALIAS __attribute__((may_alias))
#endif

namespace torchops::detail {

template <class T, int N>
struct TORCHOPS_MAY_ALIAS Pack {
  T lane[N];

  TORCHOPS_INLINE T& operator[](int e) { return lane[e]; }
  TORCHOPS_INLINE const T& operator[](int e) const { return lane[e]; }
};

template <int N, class T>
TORCHOPS_INLINE Pack<T, N> repeat(T value) {
  Pack<T, N> pack;
  TORCHOPS_EACH_LANE(e, N) pack[e] = value;
  return pack;
}

// The same bits as another type of equal size.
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

}  // namespace torchops::detail
