// How a functor of rows describes its operands and reductions, to the walks of both devices.
#pragma once

#include "../numeric/pack.h"
#include "access.h"

// For the lambda that handles one pack.
#define TORCHOPS_STEP __attribute__((always_inline))

namespace torchops::detail {

// In place of a sweep: one element of each row; and one at a column that the functor computes.
constexpr int kOnce = -1, kAnywhere = -2;

// Values that the phases of a row may keep for later ones.
constexpr int kMaxKept = 2;

// Reductions that one call combines, which bounds the shared memory of a GPU block.
constexpr int kCombinedAtOnce = 4;

// What remains of an output that is summed over rows.
enum class Fold : u8 { none, columns, total };

// What one entry of an operand stands for. A row's *groups* are its runs of `F::group` elements.
enum class Grain : u8 { element, pair, group };

template <class T>
struct Sum;

template <class T, int Sweep, bool IsRead, bool InMemory, Grain G = Grain::element,
          Fold F = Fold::none, class Merge = Sum<T>>
struct Use {
  using Type = T;
  using Rule = Merge;
  static constexpr Grain grain = G;
  static constexpr int lanes_in_entry = G == Grain::pair ? 2 : 1;
  static constexpr int sweep = Sweep;
  static constexpr bool is_read = IsRead, in_memory = InMemory;
  static constexpr Fold fold = F;
};

template <class T, int Sweep, Grain G>
using Reads = Use<T, Sweep, true, true, G>;
template <class T, int Sweep>
using Counts = Use<T, Sweep, false, false>;
template <class T, int Sweep, Grain G>
using Writes = Use<T, Sweep, false, true, G>;
// The rule is Sum or LargestMagnitude, whose partial results can both begin as 0.
template <class T, int Sweep, Fold F, class Rule>
using Folds = Use<T, Sweep, false, true, Grain::element, F, Rule>;

template <class... Items>
struct List {
  static constexpr int count = sizeof...(Items);
};

template <int K, class Items>
struct ItemAt;
template <int K, class First, class... Rest>
struct ItemAt<K, List<First, Rest...>> : ItemAt<K - 1, List<Rest...>> {};
template <class First, class... Rest>
struct ItemAt<0, List<First, Rest...>> {
  using type = First;
};
template <int K, class Items>
using At = typename ItemAt<K, Items>::type;

// One `Of<K>` for each K below `Count`.
template <template <int> class Of, int Count>
struct Each : Each<Of, Count - 1> {
  Of<Count - 1> last;

  template <int K>
  TORCHOPS_INLINE Of<K>& at() {
    return static_cast<Each<Of, K + 1>&>(*this).last;
  }
};
template <template <int> class Of>
struct Each<Of, 0> {};

template <int K>
struct Index {
  static constexpr int value = K;
};

template <int Count, class Visit>
TORCHOPS_INLINE void each_index(const Visit& visit) {
  if constexpr (Count > 0) {
    each_index<Count - 1>(visit);
    visit(Index<Count - 1>{});
  }
}

// Reductions. `Long` is the type in which a long run of partial results is gathered.

template <class T>
struct Sum {
  using Type = T;
  using Long = Choose<same<T, f32>, f64, T>;

  TORCHOPS_INLINE static T neutral() { return 0; }

  template <class U>
  TORCHOPS_INLINE static U merge(U a, U b) {
    if constexpr (same<U, f32> || same<U, f64>) return a + b;
    else return U(Unsigned<sizeof(U)>(a) + Unsigned<sizeof(U)>(b));
  }
};

// NaN wins.
template <class T, bool IsLargest>
struct Extreme {
  using Type = T;
  using Long = T;

  TORCHOPS_INLINE static T neutral() {
    using U = Unsigned<sizeof(T)>;
    constexpr U sign = U(1) << (8 * sizeof(T) - 1);
    if constexpr (same<T, f32> || same<T, f64>) {
      constexpr U infinity = U(same<T, f32> ? 0x7f800000ull : 0x7ffull << 52);
      return bit_cast<T>(U(IsLargest ? infinity | sign : infinity));
    } else {
      constexpr U lowest = same<T, U> ? 0 : sign;
      return T(IsLargest ? lowest : ~lowest);
    }
  }

  TORCHOPS_INLINE static T merge(T a, T b) {
#if TORCHOPS_ARCH >= 800
    if constexpr (same<T, f32>) {
      if (IsLargest) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return ((IsLargest ? a > b : a < b) | (a != a)) ? a : b;
  }
};
template <class T>
using Largest = Extreme<T, true>;
template <class T>
using Smallest = Extreme<T, false>;

// Largest, of terms whose sign bit is clear. Their bits are then ordered as they are.
template <class T>
struct LargestMagnitude : Largest<T> {};

// Merges the upper half of the lanes into the lower, until `To` are left.
template <class Rule, int To, class T, int N>
TORCHOPS_INLINE Pack<T, To> halved(const Pack<T, N>& values) {
  if constexpr (N == To) {
    return values;
  } else {
    Pack<T, N / 2> half;
    TORCHOPS_EACH_LANE(e, N / 2) half[e] = Rule::merge(values[e], values[e + N / 2]);
    return halved<Rule, To>(half);
  }
}

}  // namespace torchops::detail
