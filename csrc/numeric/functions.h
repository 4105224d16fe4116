// The elementwise operations of generated kernels that take more than one C++ expression.
#pragma once

#include "convert.h"
#include "float4.h"

namespace torchops::detail {

// Arithmetic on T is done in this type. For integers it is unsigned, so that overflow wraps.
template <class T>
using Wrapping =
    Conditional<is_same<T, f32> || is_same<T, f64>, T, Conditional<sizeof(T) == 8, u64, u32>>;

template <class T>
constexpr bool has_sign = T(-1) < T(1);

// Divides, and truncates toward zero. Dividing by zero gives 0, and the lowest value over -1 wraps.
template <class T>
TORCHOPS_INLINE T integer_quotient(T a, T b) {
  if constexpr (sizeof(T) <= 2 || (sizeof(T) == 4 && !TORCHOPS_ARCH)) {
    // A float division is exact here and, unlike an integer one, has a vector instruction.
    using F = Conditional<sizeof(T) <= 2, f32, f64>;
    const bool negates = has_sign<T> && b == T(-1);
    const T quotient = T(F(a) / F((b == 0) | negates ? T(1) : b));
    return b == 0 ? T(0) : negates ? T(0 - Wrapping<T>(a)) : quotient;
  } else {
    if (b == 0) return 0;
    return has_sign<T> && b == T(-1) ? T(0 - Wrapping<T>(a)) : a / b;
  }
}

template <class T>
TORCHOPS_INLINE T integer_power(T base, T exponent) {
  if (has_sign<T> && i64(exponent) < 0) {
    if (base == T(-1)) return exponent & 1 ? base : T(1);
    return base == 1;
  }
  Wrapping<T> result = 1, factor = Wrapping<T>(base);
  for (u64 rest = u64(exponent); rest != 0; rest /= 2, factor *= factor) {
    if (rest % 2) result *= factor;
  }
  return T(result);
}

// In both shifts, a count that is negative or at least the type's width shifts every bit out.
template <class T>
TORCHOPS_INLINE T shift_left(T a, T count) {
  constexpr Wrapping<T> last = 8 * sizeof(T) - 1;
  const T shifted = T(Wrapping<T>(a) << (Wrapping<T>(count) & last));
  return Wrapping<T>(count) <= last ? shifted : T(0);
}

template <class T>
TORCHOPS_INLINE T shift_right(T a, T count) {
  constexpr Wrapping<T> last = 8 * sizeof(T) - 1;
  const T shifted = T(a >> min_of(Wrapping<T>(count), last));
  return has_sign<T> || Wrapping<T>(count) <= last ? shifted : T(0);
}

template <class T>
TORCHOPS_INLINE bool sign_bit(T a) {
  return bit_cast<Conditional<sizeof(T) == 4, i32, i64>>(a) < 0;
}

// Returns a / b, correctly rounded if b and its reciprocal are normal and |a| is at least 2^-100
// (Brisebarre, Muller and Raina, 2004). A smaller `a` gives a quotient that is also tiny. On the
// GPU, one correction by the exact remainder replaces the division.
TORCHOPS_INLINE f32 divide_by_scale(f32 a, f32 b, [[maybe_unused]] f32 reciprocal) {
#if TORCHOPS_ARCH
  const f32 near = a * reciprocal;
  return fmaf(-fmaf(near, b, -a), reciprocal, near);
#else
  return a / b;
#endif
}

// Returns a / b, where all elements share b, and so its reciprocal. The GPU's own division takes
// five times as long for a warp in which one `a` is 0 or inf.
TORCHOPS_INLINE f32 divide_by_number(f32 a, f32 b) {
#if TORCHOPS_ARCH
  const bool is_moderate = magnitude(b) >= 0x1p-40f && magnitude(b) <= 0x1p40f;
  const f32 reciprocal = 1 / b, limit = is_moderate ? 0x1p80f : 0;
  const bool is_usual = magnitude(a) >= 0x1p-80f && magnitude(a) <= limit;
  const f32 quotient = is_usual ? divide_by_scale(a, b, reciprocal) : a * reciprocal;
  // `a + a == a` holds only for 0 and inf, whose product with the reciprocal is exact.
  if (__builtin_expect(is_usual || (is_moderate && a + a == a), true)) return quotient;
#endif
  return a / b;
}

// Returns a / (sqrt(b) * factor + offset), for AdamW8bit. On the GPU it is within a few ulp, and
// takes a third of the instructions of the exact form, whose branches also make the kernel spill.
// A subnormal `b` would take three more, so float32's least normal value is added to it.
TORCHOPS_INLINE f32 divide_by_root(f32 a, f32 b, f32 factor, f32 offset) {
  b += 0x1p-126f;
#if TORCHOPS_ARCH
  f32 root, reciprocal;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(b));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fmaf(root, factor, offset)));
  return a * reciprocal;
#else
  return a / (__builtin_sqrtf(b) * factor + offset);
#endif
}

// Returns a / (1 + e), which is a * sigmoid(b) for e = exp(-b). A GPU's division takes many
// instructions, and is slow for 0, so float32 uses the approximate reciprocal, which is within 1
// ulp. That instruction flushes a subnormal result, so it is given a quarter of the denominator.
// The CPU divides, because Intel CPUs are slow to multiply by a subnormal reciprocal.
template <class T>
TORCHOPS_INLINE T divide_by_one_plus(T a, T e) {
#if TORCHOPS_ARCH
  if constexpr (is_same<T, f32>) {
    f32 reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fmaf(e, 0.25f, 0.25f)));
    return a * (reciprocal * 0.25f);
  }
#endif
  return TORCHOPS_ARCH ? a * (1 / (1 + e)) : a / (1 + e);
}

// Returns 0 if `dropped`, and otherwise `value`. Unlike `?:`, a mask never becomes a branch that
// stops vectorisation.
template <class T>
TORCHOPS_INLINE T zero_if(bool dropped, T value) {
  using U = Unsigned<sizeof(T)>;
  return bit_cast<T>(bit_cast<U>(value) & (U(dropped) - 1));
}

// Reads a number argument or constant, which the caller stored at the start of an 8-byte slot.
template <class T>
TORCHOPS_INLINE T from_slot(u64 slot) {
  return bit_cast<T>(Unsigned<sizeof(T)>(slot));
}

}  // namespace torchops::detail
