// The CPU's accumulator for a reduction. It is written with vector types because g++ would not
// vectorise these steps. Its register is 32 bytes on every instruction set, so all of them add in
// the same order.
#pragma once

#include "../row_functor.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <class ReduceOp>
class Accumulator {
  using T = typename ReduceOp::Type;
  static constexpr int width = 32 / sizeof(T);
  typedef T Register __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  typedef Unsigned<sizeof(T)> Bits __attribute__((vector_size(32)));
  typedef Conditional<sizeof(T) == 4, i32, i64> Signed __attribute__((vector_size(32)));

 public:
  T value;  // This is the result as of the last `flush`.

  TORCHOPS_HOST Accumulator() { clear(); }
  TORCHOPS_HOST static T identity() { return ReduceOp::identity(); }

  template <int N>
  TORCHOPS_HOST void add(const Pack<T, N>& terms) {
    Register all;
    tree_merge<N / width>(all, reinterpret_cast<const Register*>(terms.element));
    merge(recent_, all);
  }
  TORCHOPS_HOST void add(T term) { earlier_ = ReduceOp::merge(earlier_, WideType(term)); }

  // Reduces the register's lanes into the wider running result, and updates `value`.
  TORCHOPS_HOST void flush() {
    merge_lanes<width / 2>();
    add(recent_[0]), clear();
    value = T(earlier_);
  }

 private:
  using WideType = typename ReduceOp::WideType;

  TORCHOPS_HOST void clear() { recent_ = Register{} + identity(); }

  // Merges lane by lane. Max and Min propagate NaN: the select passes on a NaN in `b`, and a NaN in
  // `a` sets every bit. Magnitudes are ordered as their bits are, with NaN largest.
  TORCHOPS_HOST static void merge(Register& a, const Register& b) {
    if constexpr (is_same<ReduceOp, AbsMax<T>>)
      a = Register(Signed(a) > Signed(b) ? Signed(a) : Signed(b));
    else if constexpr (is_same<ReduceOp, Max<T>>) a = Register(Bits(a > b ? a : b) | Bits(a != a));
    else if constexpr (is_same<ReduceOp, Min<T>>) a = Register(Bits(a < b ? a : b) | Bits(a != a));
    else if constexpr (is_same<T, f32> || is_same<T, f64>) a += b;
    else a = Register(Bits(a) + Bits(b));
  }

  template <int Count>
  TORCHOPS_HOST static void tree_merge(Register& all, const Register* terms) {
    if constexpr (Count == 1) {
      all = *terms;
    } else {
      Register rest;
      tree_merge<Count / 2>(all, terms), tree_merge<Count / 2>(rest, terms + Count / 2);
      merge(all, rest);
    }
  }

  // Reduces across the lanes with a butterfly: each lane merges with the one whose index differs in
  // the bit M.
  template <int M>
  TORCHOPS_HOST void merge_lanes() {
    const Register& x = recent_;
    if constexpr (width == 4) merge(recent_, Register{x[M], x[1 ^ M], x[2 ^ M], x[3 ^ M]});
    else
      merge(recent_,
            Register{x[M], x[1 ^ M], x[2 ^ M], x[3 ^ M], x[4 ^ M], x[5 ^ M], x[6 ^ M], x[7 ^ M]});
    if constexpr (M > 1) merge_lanes<M / 2>();
  }

  Register recent_;  // This holds the packs added since the last `flush`.
  WideType earlier_ = ReduceOp::identity();
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
