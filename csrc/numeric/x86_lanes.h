// Widening, narrowing and other operations on AVX2 and AVX-512 registers of any width. They are in
// assembly because compilers generate poor code for them.
#pragma once

#include "isa.h"
#include "scalar.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {
namespace x86 {

// `Lanes<T, L>` is a vector of L values of a dtype. A dtype that C++ cannot compute in is held as
// its bits.
template <class T>
using Lane = Conditional<is_narrow_float<T> || is_same<T, b8>, Unsigned<sizeof(T)>, T>;
template <class T, int L>
using Lanes = Vec<Lane<T>, L * sizeof(T)>;

// One register holds this many of L values of T.
template <class T, int L>
constexpr int kLanesInRegister = min_of<int>(L, Isa::bytes / sizeof(T));

template <int L, class T>
TORCHOPS_HOST Lanes<T, L> load(const T* x) {
  return TORCHOPS_VEC_AT(Lane<T>, L * sizeof(T), x);
}

template <class T, class V>
TORCHOPS_HOST void store(T* y, V values) {
  TORCHOPS_VEC_AT(u8, sizeof(V), y) = Vec<u8, sizeof(V)>(values);
}

// These emit an instruction with one source operand: the register `in`, or the L values at `x`.
#define TORCHOPS_X86(name, out, in) asm(name " %1, %0" : "=v"(out) : "v"(in))
#define TORCHOPS_X86_AT(name, out, x, L) \
  asm(name " %1, %0" : "=v"(out) : "m"(*reinterpret_cast<const char (*)[L * sizeof(*x)]>(x)))

// Loads L integers and widens them, by sign extension if From is signed and by zero extension if
// not.
template <class To, int L, class From>
TORCHOPS_HOST Lanes<To, L> extended(const From* x) {
  Lanes<To, L> y;
#define TORCHOPS_CASE(from, to, sizes)                                           \
  if constexpr (sizeof(From) == from && sizeof(To) == to) {                      \
    if constexpr (Lane<From>(-1) < 1) TORCHOPS_X86_AT("vpmovsx" sizes, y, x, L); \
    else TORCHOPS_X86_AT("vpmovzx" sizes, y, x, L);                              \
  }
  // clang-format off
  TORCHOPS_CASE(1, 2, "bw") TORCHOPS_CASE(1, 4, "bd") TORCHOPS_CASE(1, 8, "bq")
  TORCHOPS_CASE(2, 4, "wd") TORCHOPS_CASE(2, 8, "wq") TORCHOPS_CASE(4, 8, "dq")
  // clang-format on
#undef TORCHOPS_CASE
          return y;
}

// vector_min and vector_max return `b` in each lane where either argument is NaN.
template <class V>
TORCHOPS_HOST V vector_min(V a, V b) {
  if constexpr (is_same<V, Vec<i32, sizeof(V)>>)
    asm("vpminsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  else if constexpr (sizeof(a[0]) == 4) asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  else asm("vminpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}
template <class V>
TORCHOPS_HOST V vector_max(V a, V b) {
  if constexpr (sizeof(a[0]) == 4) asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  else asm("vmaxpd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

// Narrows the `Size`-byte elements of two registers to half their width, into one register. Each 16
// bytes of it come from the same 16 bytes of `a` and then of `b`. An 8-byte element keeps its low
// half; any other is taken as signed, and saturates.
template <int Size, bool ToUnsigned, class V>
TORCHOPS_HOST V packed(V a, V b) {
#define TORCHOPS_PACK(name) asm(name " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b))
  if constexpr (Size == 8) TORCHOPS_PACK("vshufps $0x88,");
  else if constexpr (Size == 4 && ToUnsigned) TORCHOPS_PACK("vpackusdw");
  else if constexpr (Size == 4) TORCHOPS_PACK("vpackssdw");
  else if constexpr (ToUnsigned) TORCHOPS_PACK("vpackuswb");
  else TORCHOPS_PACK("vpacksswb");
#undef TORCHOPS_PACK
  return a;
}

// Restores the elements' order after `Ways` registers were packed into one, which interleaves them
// within each 16 bytes.
template <int Ways, class V>
TORCHOPS_HOST V in_order(V v) {
  constexpr int groups = sizeof(V) / 16, words = 4 / Ways;
  if constexpr (groups == 1) return v;
#define TORCHOPS_AT(j) (j) / words % groups * 4 + (j) / words / groups* words + (j) % words
#define TORCHOPS_FOUR(j) TORCHOPS_AT(j), TORCHOPS_AT(j + 1), TORCHOPS_AT(j + 2), TORCHOPS_AT(j + 3)
  if constexpr (groups == 2) {
    const Vec<i32, sizeof(V)> order{TORCHOPS_FOUR(0), TORCHOPS_FOUR(4)};
    if constexpr (Ways == 2) TORCHOPS_X86("vpermq $0xd8,", v, v);
    else asm("vpermd %1, %2, %0" : "=v"(v) : "v"(v), "v"(order));
  } else if constexpr (groups == 4) {
    const Vec<i32, sizeof(V)> order{TORCHOPS_FOUR(0), TORCHOPS_FOUR(4), TORCHOPS_FOUR(8),
                                    TORCHOPS_FOUR(12)};
    asm("vpermd %1, %2, %0" : "=v"(v) : "v"(v), "v"(order));
  }
#undef TORCHOPS_FOUR
#undef TORCHOPS_AT
  return v;
}

// This is register r of those that hold L wide values. If fewer registers hold them all, they
// repeat.
#define TORCHOPS_REGISTER(r) wide((r) * kLanesInRegister<Wide, L> % L)

// Narrows L values to To with `packed`, and leaves them interleaved. `wide(e)` returns the register
// of wide values from index e on.
template <class To, class Wide, int L, class Get>
TORCHOPS_HOST auto all_packed(const Get& wide) {
  constexpr bool to_unsigned = Lane<To>(-1) > 1;
  if constexpr (sizeof(Wide) == 2 * sizeof(To)) {
    return packed<sizeof(Wide), to_unsigned>(TORCHOPS_REGISTER(0), TORCHOPS_REGISTER(1));
  } else {
    static_assert(sizeof(Wide) == 4 && sizeof(To) == 1);
    return packed<2, to_unsigned>(packed<4, false>(TORCHOPS_REGISTER(0), TORCHOPS_REGISTER(1)),
                                  packed<4, false>(TORCHOPS_REGISTER(2), TORCHOPS_REGISTER(3)));
  }
}

template <class To, int L, class V>
TORCHOPS_HOST Lanes<To, L> first_lanes(V v) {
  Lanes<To, L> y;
  __builtin_memcpy(&y, &v, sizeof(y));
  return y;
}

// Narrows L values as `all_packed` does, and puts them in order.
template <class To, class Wide, int L, class Get>
TORCHOPS_HOST Lanes<To, L> shortened(const Get& wide) {
  return first_lanes<To, L>(in_order<sizeof(Wide) / sizeof(To)>(all_packed<To, Wide, L>(wide)));
}

// Concatenates the results of a narrowing instruction that gives half a register. `wide(e)` returns
// that result for the values from index e on.
template <class To, class Wide, int L, class Get>
TORCHOPS_HOST Lanes<To, L> joined(const Get& wide) {
  using Half = Vec<u8, kLanesInRegister<Wide, L> * sizeof(To)>;
  if constexpr (kLanesInRegister<Wide, L> == L) return Lanes<To, L>(wide(0));
  else return Lanes<To, L>(Isa::join(Half(TORCHOPS_REGISTER(0)), Half(TORCHOPS_REGISTER(1))));
}

#undef TORCHOPS_REGISTER

}  // namespace x86
}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
