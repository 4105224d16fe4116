// A float64 log and exp that are just precise enough for the float32 pow of generated CPU kernels.
// They have no call or branch.
#pragma once

#include "cpu_log.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Returns ln(x) to 34 bits, for a positive normal x.
TORCHOPS_HOST f64 approximate_log(f64 x) {
  const auto [e, f] = split(x);
  const f64 s = f / (f + 2);
  const f64 near = s * polynomial(s * s, 2, 2 / 3., 2 / 5., 2 / 7., 2 / 9., 2 / 11.);
  return multiply_add(e, kLogOfTwo, near);
}

// Returns e^x to 31 bits, provided that it is a normal number.
TORCHOPS_HOST f64 approximate_exp(f64 x) {
  const auto [rounded, r] = range_reduce(x);
  const f64 p =
      polynomial(r, 1, 1, 1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720., 1 / 5040., 1 / 40320.);
  return bit_cast<f64>(bit_cast<u64>(p) + (bit_cast<u64>(rounded) << 52));
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
