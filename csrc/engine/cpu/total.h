// A reduction along a row, in one register. Left to itself, g++ makes these steps scalar.
#pragma once

#include "../uses.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <class Rule>
class Total {
  using T = typename Rule::Type;
  static constexpr int width = 32 / sizeof(T);
  typedef T Register __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  typedef Unsigned<sizeof(T)> Bits __attribute__((vector_size(32)));
  typedef Choose<sizeof(T) == 4, i32, i64> Signed __attribute__((vector_size(32)));

 public:
  T value;

  TORCHOPS_HOST Total() { clear(); }
  TORCHOPS_HOST static T neutral() { return Rule::neutral(); }

  template <int N>
  TORCHOPS_HOST void add(const Pack<T, N>& terms) {
    Register all;
    gather<N / width>(all, reinterpret_cast<const Register*>(terms.lane));
    merge(recent_, all);
  }
  TORCHOPS_HOST void add(T term) { earlier_ = Rule::merge(earlier_, Long(term)); }

  // Moves what the register holds into the wider type, and sets `value`.
  TORCHOPS_HOST void settle() {
    across<width / 2>();
    add(recent_[0]), clear();
    value = T(earlier_);
  }

 private:
  using Long = typename Rule::Long;

  TORCHOPS_HOST void clear() { recent_ = Register{} + neutral(); }

  TORCHOPS_HOST static void merge(Register& a, const Register& b) {
    if constexpr (same<Rule, LargestMagnitude<T>>)
      a = Register(Signed(a) > Signed(b) ? Signed(a) : Signed(b));
    else if constexpr (same<Rule, Largest<T>>) a = Register(Bits(a > b ? a : b) | Bits(a != a));
    else if constexpr (same<Rule, Smallest<T>>) a = Register(Bits(a < b ? a : b) | Bits(a != a));
    else if constexpr (same<T, f32> || same<T, f64>) a += b;
    else a = Register(Bits(a) + Bits(b));
  }

  template <int Count>
  TORCHOPS_HOST static void gather(Register& all, const Register* terms) {
    if constexpr (Count == 1) {
      all = *terms;
    } else {
      Register rest;
      gather<Count / 2>(all, terms), gather<Count / 2>(rest, terms + Count / 2);
      merge(all, rest);
    }
  }

  template <int M>
  TORCHOPS_HOST void across() {
    const Register& x = recent_;
    if constexpr (width == 4) merge(recent_, Register{x[M], x[1 ^ M], x[2 ^ M], x[3 ^ M]});
    else
      merge(recent_,
            Register{x[M], x[1 ^ M], x[2 ^ M], x[3 ^ M], x[4 ^ M], x[5 ^ M], x[6 ^ M], x[7 ^ M]});
    if constexpr (M > 1) across<M / 2>();
  }

  Register recent_;
  Long earlier_ = Rule::neutral();
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
