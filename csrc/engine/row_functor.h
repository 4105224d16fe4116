// How a functor of rows describes its operands and reductions, to the kernels of both devices.
#pragma once

#include "../numeric/pack.h"
#include "access.h"

// For the lambda that handles one pack.
#define TORCHOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace torchops::detail {

// In place of a loop: one element of each row; and one at a column that the functor computes.
constexpr int kPerRow = -1, kGathered = -2;

// Values that the phases of a row may keep for later ones.
constexpr int kMaxCachedValues = 2;

// Reductions that one call combines, which bounds the shared memory of a GPU block.
constexpr int kMaxReductionsAtOnce = 4;

// What remains of an output that is summed over rows.
enum class CrossRow : u8 { none, per_column, scalar };

// What one entry of an operand stands for. A row's *groups* are its runs of `F::group` elements.
enum class Granularity : u8 { element, pair, quant_group };

template <class T>
struct Sum;

template <class T, int LoopIndex, bool IsRead, bool InMemory, Granularity G = Granularity::element,
          CrossRow F = CrossRow::none, class Merge = Sum<T>>
struct OperandUse {
  using Type = T;
  using ReduceOp = Merge;
  static constexpr Granularity granularity = G;
  static constexpr int elements_per_entry = G == Granularity::pair ? 2 : 1;
  static constexpr int loop = LoopIndex;
  static constexpr bool is_read = IsRead, in_memory = InMemory;
  static constexpr CrossRow cross_row = F;
};

template <class T, int LoopIndex, Granularity G>
using Reads = OperandUse<T, LoopIndex, true, true, G>;
template <class T, int LoopIndex>
using ReadsPositions = OperandUse<T, LoopIndex, false, false>;
template <class T, int LoopIndex, Granularity G>
using Writes = OperandUse<T, LoopIndex, false, true, G>;
// The rule is Sum or AbsMax, whose partial results can both begin as 0.
template <class T, int LoopIndex, CrossRow F, class ReduceOp>
using ReducesAcrossRows = OperandUse<T, LoopIndex, false, true, Granularity::element, F, ReduceOp>;

template <class... Items>
struct TypeList {
  static constexpr int count = sizeof...(Items);
};

template <int K, class Items>
struct TypeAtOf;
template <int K, class First, class... Rest>
struct TypeAtOf<K, TypeList<First, Rest...>> : TypeAtOf<K - 1, TypeList<Rest...>> {};
template <class First, class... Rest>
struct TypeAtOf<0, TypeList<First, Rest...>> {
  using type = First;
};
template <int K, class Items>
using TypeAt = typename TypeAtOf<K, Items>::type;

// One `Of<K>` for each K below `Count`.
template <template <int> class Of, int Count>
struct IndexedTuple : IndexedTuple<Of, Count - 1> {
  Of<Count - 1> last;

  template <int K>
  TORCHOPS_INLINE Of<K>& at() {
    return static_cast<IndexedTuple<Of, K + 1>&>(*this).last;
  }
};
template <template <int> class Of>
struct IndexedTuple<Of, 0> {};

template <int K>
struct Index {
  static constexpr int value = K;
};

template <int Count, class Visit>
TORCHOPS_INLINE void for_each_index(const Visit& visit) {
  if constexpr (Count > 0) {
    for_each_index<Count - 1>(visit);
    visit(Index<Count - 1>{});
  }
}

// Reductions. `WideType` is the type in which a long run of partial results is gathered.

template <class T>
struct Sum {
  using Type = T;
  using WideType = Conditional<is_same<T, f32>, f64, T>;

  TORCHOPS_INLINE static T identity() { return 0; }

  template <class U>
  TORCHOPS_INLINE static U merge(U a, U b) {
    if constexpr (is_same<U, f32> || is_same<U, f64>) return a + b;
    else return U(Unsigned<sizeof(U)>(a) + Unsigned<sizeof(U)>(b));
  }
};

// NaN wins.
template <class T, bool IsMax>
struct MinOrMax {
  using Type = T;
  using WideType = T;

  TORCHOPS_INLINE static T identity() {
    using U = Unsigned<sizeof(T)>;
    constexpr U sign = U(1) << (8 * sizeof(T) - 1);
    if constexpr (is_same<T, f32> || is_same<T, f64>) {
      constexpr U infinity = U(is_same<T, f32> ? 0x7f800000ull : 0x7ffull << 52);
      return bit_cast<T>(U(IsMax ? infinity | sign : infinity));
    } else {
      constexpr U lowest = is_same<T, U> ? 0 : sign;
      return T(IsMax ? lowest : ~lowest);
    }
  }

  TORCHOPS_INLINE static T merge(T a, T b) {
#if TORCHOPS_ARCH >= 800
    if constexpr (is_same<T, f32>) {
      if (IsMax) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return ((IsMax ? a > b : a < b) | (a != a)) ? a : b;
  }
};
template <class T>
using Max = MinOrMax<T, true>;
template <class T>
using Min = MinOrMax<T, false>;

// Largest, of terms whose sign bit is clear. Their bits are then ordered as they are.
template <class T>
struct AbsMax : Max<T> {};

// Merges the upper half of the lanes into the lower, until `To` are left.
template <class ReduceOp, int To, class T, int N>
TORCHOPS_INLINE Pack<T, To> tree_reduce(const Pack<T, N>& values) {
  if constexpr (N == To) {
    return values;
  } else {
    Pack<T, N / 2> half;
    TORCHOPS_STATIC_FOR(e, N / 2) half[e] = ReduceOp::merge(values[e], values[e + N / 2]);
    return tree_reduce<ReduceOp, To>(half);
  }
}

}  // namespace torchops::detail
