// Logarithms for generated CPU kernels, without a call or a branch. Each is within 3 ulp.
#pragma once

#include "cpu_exp.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

template <class T>
constexpr T kInf = T(__builtin_inf());

// A Split is a number written as 2^e (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2).
template <class T>
struct Split {
  T e, f;
};

// Splits x 2^offset, for a positive normal x.
template <class T>
TORCHOPS_HOST Split<T> split(T x, T offset = 0) {
  using U = Unsigned<sizeof(T)>;
  constexpr Format form = format<T>();
  constexpr T whole = T(power_of_two(form.mantissa));
  // Adding the bits of 1 minus those of sqrt(1/2) carries into the exponent from sqrt(2) on. The
  // exponent field then becomes a float by way of the mantissa of `whole`.
  const U low = bit_cast<U>(T(0x1.6a09e667f3bcdp-1));
  const U moved = bit_cast<U>(x) + (bit_cast<U>(T(1)) - low);
  const T e = bit_cast<T>(moved >> form.mantissa | bit_cast<U>(whole));
  return {e - (whole + form.bias - offset), bit_cast<T>(moved % U(whole) + low) - 1};
}

// Splits any positive x. A subnormal is normalised through its bits, since multiplying it would be
// slow.
template <class T>
TORCHOPS_HOST Split<T> split_any(T x) {
  using U = Unsigned<sizeof(T)>;
  constexpr int least = format<T>().min_exponent();
  const bool is_subnormal = x < T(power_of_two(least));
  const T scaled = bit_cast<T>(bit_cast<U>(x) | bit_cast<U>(T(1))) - 1;
  return split(is_subnormal ? scaled : x, is_subnormal ? T(least) : T(0));
}

// Approximates (2 atanh(s) - 2 s) / s^3 as a polynomial in z = s^2, for |s| <= 0.172, with
// coefficients fitted for the least error.
template <class T>
TORCHOPS_HOST T log_polynomial(T z) {
  if constexpr (is_same<T, f32>) {
    return polynomial(z, 0x1.55557ap-1, 0x1.995e9ap-2, 0x1.31e67ep-2);
  } else {
    return polynomial(z, 0x1.5555555555593p-1, 0x1.999999997fb2ep-2, 0x1.2492494217caap-2,
                      0x1.c71c51e7dab2dp-3, 0x1.74664631be16dp-3, 0x1.39a0f4898b53fp-3,
                      0x1.2f0d92f274a8fp-3);
  }
}

// Returns ln(1 + f), which is 2 atanh(s) for s = f / (f + 2). Writing the leading term 2 s as
// f - s * f confines the division's rounding error to a small term.
template <class T>
TORCHOPS_HOST T log_near_one(T f) {
  const T s = f / (f + 2), z = s * s;
  return multiply_add(multiply_add(log_polynomial(z), z, -f), s, f);
}

// Returns `e` for a positive finite x, and otherwise the logarithm of x, which is ±inf or NaN and
// so survives the caller's sum. Nested selects on the result would take twice the instructions.
template <class T>
TORCHOPS_HOST T exponent_or_special(T x, T e) {
  const T above = x < kInf<T> ? e : x;
  return or_nan(x < 0, x == 0 ? -kInf<T> : above);
}

// Returns the logarithm of x to the base in which Euler's number has the logarithm `log_of_e`, and
// 2 has `log_of_two` + `rest_of_two`. Those two parts make log10 of a power of ten an exact
// integer.
template <class T>
TORCHOPS_HOST T logarithm(T x, f64 log_of_e, f64 log_of_two, f64 rest_of_two = 0) {
  const auto [exponent, f] = split_any(x);
  const T e = exponent_or_special(x, exponent), near = log_near_one(f);
  const T part =
      rest_of_two ? multiply_add(near, T(log_of_e), e * T(rest_of_two)) : near * T(log_of_e);
  return multiply_add(e, T(log_of_two), part);
}

constexpr f64 kLogOfTwo = 0x1.62e42fefa39efp-1;

template <class T>
TORCHOPS_HOST T c_log(T x) {
  return logarithm(x, 1, kLogOfTwo);
}

template <class T>
TORCHOPS_HOST T c_log2(T x) {
  return logarithm(x, 0x1.71547652b82fep0, 1);
}

template <class T>
TORCHOPS_HOST T c_log10(T x) {
  return logarithm(x, 0x1.bcb7b1526e50ep-2, by_precision<T>(0x1.344p-2, 0x1.34413509f6p-2),
                   by_precision<T>(0x1.3509f8p-18, 0x1.9fef311f12b36p-42));
}

// The rounding error of 1 + x matters only where the sum is near 1, and there x itself serves as f.
template <class T>
TORCHOPS_HOST T c_log1p(T x) {
  const T sum = x + 1;
  const auto [e, f] = split(sum);
  const T near = log_near_one((e == 0) & !is_tiny(x) ? x : f);
  const T y = multiply_add(exponent_or_special(sum, e), T(kLogOfTwo), near);
  return is_tiny(x) ? x : y;
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
