// The 17 dtypes: their storage types, run-time tags and number formats.
#pragma once

#include "base.h"

namespace torchops::detail {

// A dtype that C++ cannot compute in is a struct around its bits. b8 is bool, and any non-zero byte
// is true.
// clang-format off
struct b8 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3fn { u8 bits; };
struct e5m2 { u8 bits; };
struct e4m3fnuz { u8 bits; };
struct e5m2fnuz { u8 bits; };

#define TORCHOPS_EACH_DTYPE(X)                                    \
  X(b8) X(u8) X(u16) X(u32) X(u64) X(i8) X(i16) X(i32) X(i64)     \
  X(f16) X(bf16) X(f32) X(f64) X(e4m3fn) X(e5m2) X(e4m3fnuz) X(e5m2fnuz)
// clang-format on

#define TORCHOPS_ENUMERATOR(T) T,
enum class DType : u8 { TORCHOPS_EACH_DTYPE(TORCHOPS_ENUMERATOR) };
#undef TORCHOPS_ENUMERATOR

// A Tag passes a storage type as a value, and maps it to its DType.
template <class T>
struct Tag;
#define TORCHOPS_TAG(T)                      \
  template <>                                \
  struct Tag<T> {                            \
    using type = T;                          \
    static constexpr DType dtype = DType::T; \
  };
TORCHOPS_EACH_DTYPE(TORCHOPS_TAG)
#undef TORCHOPS_TAG

enum class Kind : u8 { boolean, unsigned_integer, signed_integer, floating };

// This says how a float format encodes inf and NaN.
enum class Specials : u8 {
  ieee,           // The top exponent holds inf and NaN.
  finite,         // There is no inf, and the all-ones magnitude is NaN.
  unsigned_zero,  // There is no inf and no -0, and the sign bit alone is NaN.
};

TORCHOPS_INLINE constexpr f64 power_of_two(int exponent) {
  f64 result = 1;
  f64 factor = exponent < 0 ? 0.5 : 2.0;
  for (int rest = exponent < 0 ? -exponent : exponent; rest != 0; rest /= 2) {
    if (rest % 2) result *= factor;
    if (rest > 1) factor *= factor;
  }
  return result;
}

struct Format {
  Kind kind;
  int size;          // The size is in bytes.
  int mantissa = 0;  // This counts the stored bits, without the implicit one.
  int bias = 0;
  Specials specials = Specials::ieee;

  TORCHOPS_INLINE constexpr bool is_float() const { return kind == Kind::floating; }
  TORCHOPS_INLINE constexpr bool is_integer() const { return !is_float() && kind != Kind::boolean; }

  // These apply to integer formats.
  TORCHOPS_INLINE constexpr int value_bits() const {
    return 8 * size - (kind == Kind::signed_integer);
  }
  TORCHOPS_INLINE constexpr u64 highest() const { return ~0ull >> (64 - value_bits()); }
  TORCHOPS_INLINE constexpr i64 lowest() const {
    return kind == Kind::signed_integer ? -i64(highest()) - 1 : 0;
  }

  // These apply to float formats.
  TORCHOPS_INLINE constexpr bool has_inf() const { return specials == Specials::ieee; }
  TORCHOPS_INLINE constexpr int min_exponent() const { return 1 - bias; }
  TORCHOPS_INLINE constexpr int max_exponent() const {
    return (1 << (8 * size - 1 - mantissa)) - 1 - has_inf() - bias;
  }
  TORCHOPS_INLINE constexpr f64 max() const {
    const f64 steps_below_two = specials == Specials::finite ? 2 : 1;
    return (2 - steps_below_two * power_of_two(-mantissa)) * power_of_two(max_exponent());
  }
};

TORCHOPS_INLINE constexpr Format format(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::b8:       return {Kind::boolean, 1};
    case DType::u8:       return {Kind::unsigned_integer, 1};
    case DType::u16:      return {Kind::unsigned_integer, 2};
    case DType::u32:      return {Kind::unsigned_integer, 4};
    case DType::u64:      return {Kind::unsigned_integer, 8};
    case DType::i8:       return {Kind::signed_integer, 1};
    case DType::i16:      return {Kind::signed_integer, 2};
    case DType::i32:      return {Kind::signed_integer, 4};
    case DType::i64:      return {Kind::signed_integer, 8};
    case DType::f16:      return {Kind::floating, 2, 10, 15};
    case DType::bf16:     return {Kind::floating, 2, 7, 127};
    case DType::f32:      return {Kind::floating, 4, 23, 127};
    case DType::f64:      return {Kind::floating, 8, 52, 1023};
    case DType::e4m3fn:   return {Kind::floating, 1, 3, 7, Specials::finite};
    case DType::e5m2:     return {Kind::floating, 1, 2, 15};
    case DType::e4m3fnuz: return {Kind::floating, 1, 3, 8, Specials::unsigned_zero};
    default:              return {Kind::floating, 1, 2, 16, Specials::unsigned_zero};
  }
  // clang-format on
}

template <class T>
TORCHOPS_INLINE constexpr Format format() {
  return format(Tag<T>::dtype);
}

template <class T>
constexpr bool is_float = format<T>().is_float();
template <class T>
constexpr bool is_narrow_float = is_float<T> && sizeof(T) < 4;

// Returns whether every value of `from` is a value of `to`.
TORCHOPS_INLINE constexpr bool holds(DType to, DType from) {
  const Format t = format(to), f = format(from);
  if (to == from || f.kind == Kind::boolean) return true;
  if (t.kind == Kind::boolean) return false;
  if (f.is_float()) {
    return t.is_float() && t.has_inf() && t.mantissa >= f.mantissa &&
           t.max_exponent() >= f.max_exponent() &&
           t.min_exponent() - t.mantissa <= f.min_exponent() - f.mantissa;
  }
  if (t.is_float()) return t.mantissa + 1 >= f.value_bits();
  return t.lowest() <= f.lowest() && t.highest() >= f.highest();
}

// Returns the type in which a cast with options holds a value between loading and storing it. A
// scaled cast also multiplies in that type; for any other cast, it holds the input exactly.
TORCHOPS_INLINE constexpr DType compute_dtype(DType from, DType to, bool scaled) {
  const Format f = format(from), t = format(to);
  if (scaled) {
    const bool wide_from = f.size == 8 || (f.is_integer() && f.size == 4);
    const bool wide_to = t.size == 8 || (t.is_integer() && t.size == 4);
    return wide_from || wide_to ? DType::f64 : DType::f32;
  }
  if (f.is_float()) return f.size == 8 || t.size == 8 ? DType::f64 : DType::f32;
  const bool may_wrap = t.is_integer() && !holds(to, from);
  if (f.size <= 2 && t.size < 8 && !may_wrap) return DType::f32;
  return from == DType::u64 ? DType::u64 : DType::i64;
}

#ifndef __CUDACC_RTC__
// Calls `visit(Tag<T>{})` for the storage type of `dtype`.
template <class Visit>
void with_dtype(DType dtype, Visit&& visit) {
  switch (dtype) {
#define TORCHOPS_CASE(T) \
  case DType::T:         \
    return visit(Tag<T>{});
    TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
  }
}

// Calls `visit(Tag<T>{})` for the unsigned integer of `size` bytes.
template <class Visit>
void with_size(int size, Visit&& visit) {
  if (size == 1) return visit(Tag<u8>{});
  if (size == 2) return visit(Tag<u16>{});
  if (size == 4) return visit(Tag<u32>{});
  return visit(Tag<u64>{});
}
#endif

}  // namespace torchops::detail
