// The types with which a generated row functor (torchops/_codegen/rows.py) describes its operands
// and reductions to the row kernels of both devices.
#pragma once

#include "../numeric/pack.h"
#include "access.h"

// Forces the inlining of a lambda, such as the one that handles a pack.
#define TORCHOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace torchops::detail {

// These stand in place of a loop index, for an operand of which a row uses one element. With
// kPerRow the row has only that element; with kGathered the functor computes its column.
constexpr int kPerRow = -1, kGathered = -2;

// The phases of a row may cache at most this many values of each element for later phases.
constexpr int kMaxCachedValues = 2;

// One all_reduce takes at most this many reductions, which bounds a GPU block's shared memory.
constexpr int kMaxReductionsAtOnce = 4;

// The kind of an output's cross-row reduction: `per_column` keeps the columns apart, as in a
// weight's gradient, and `scalar` sums them too.
enum class CrossRow : u8 { none, per_column, scalar };

// What one entry of an operand stands for: an element, a pair of float4 elements, or a quantisation
// group, which is a run of `F::quant_group_size` elements of a row.
enum class Granularity : u8 { element, pair, quant_group };

template <class T>
struct Sum;

// How a functor uses one operand. The functor lists one for each as `F::Uses`, by the aliases
// below.
template <class T, int LoopIndex, bool IsRead, bool InMemory, Granularity G = Granularity::element,
          CrossRow F = CrossRow::none, class Merge = Sum<T>>
struct OperandUse {
  using Type = T;
  using ReduceOp = Merge;
  static constexpr Granularity granularity = G;
  static constexpr int elements_per_entry = G == Granularity::pair ? 2 : 1;
  static constexpr int loop = LoopIndex;
  static constexpr bool is_read = IsRead, in_memory = InMemory, gathers_row = false;
  static constexpr CrossRow cross_row = F;
};

template <class T, int LoopIndex, Granularity G>
using Reads = OperandUse<T, LoopIndex, true, true, G>;
// The functor computes where this input's row lies, and calls `gather_row` before it loads a pack.
template <class T, int LoopIndex>
struct GathersRow : Reads<T, LoopIndex, Granularity::element> {
  static constexpr bool gathers_row = true;
};
template <class T, int LoopIndex>
using ReadsPositions = OperandUse<T, LoopIndex, false, false>;
template <class T, int LoopIndex, Granularity G>
using Writes = OperandUse<T, LoopIndex, false, true, G>;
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

// A tuple that holds one `Of<K>` for each K below `Count`.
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

// Calls `visit(Index<K>{})` for each K below `Count`, so that K is a constant in the body.
template <int Count, class Visit>
TORCHOPS_INLINE void for_each_index(const Visit& visit) {
  if constexpr (Count > 0) {
    for_each_index<Count - 1>(visit);
    visit(Index<Count - 1>{});
  }
}

// The reduction operators follow. `WideType` is the type in which a long sequence of partial
// results is accumulated.

template <class T>
struct Sum {
  using Type = T;
  using WideType = Conditional<is_same<T, f32>, f64, T>;

  TORCHOPS_INLINE static T identity() { return 0; }

  template <class U>
  TORCHOPS_INLINE static U merge(U a, U b) {
    if constexpr (is_same<U, f32> || is_same<U, f64>) return a + b;
    // Integers are added as unsigned, so that overflow wraps.
    else return U(Unsigned<sizeof(U)>(a) + Unsigned<sizeof(U)>(b));
  }
};

// A minimum or maximum that propagates NaN.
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

// The maximum of terms whose sign bit is clear. Such floats are ordered as their bits are, so a
// kernel may compare them as integers.
template <class T>
struct AbsMax : Max<T> {};

// Merges the upper half of a pack's elements into the lower half, until `To` elements are left.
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
