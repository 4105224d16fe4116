// Describes what a cast does to each element, in the form that the kernels take.
#pragma once

#include "../numeric/dtype.h"

namespace torchops::detail {

// These number the operands of a cast's iteration space. An operand that the rule does not use is
// an immediate.
enum CastOperand { kCastOut, kCastIn, kCastScale, kCastPosition, kCastOperands };

enum class Scaling : u8 {
  none,
  number,  // The scale operand is an immediate, with the bits of a value of the compute type.
  tensor,
};

struct CastRule {
  DType from, to;
  DType scale_type = DType::f32;
  Scaling scaling = Scaling::none;
  bool saturate = false;
  bool stochastic = false;
  u64 seed = 0;
  const u64* seed_address = nullptr;  // If this is not null, the seed is read from here instead.

  bool has_options() const { return scaling != Scaling::none || saturate || stochastic; }
  // A cast from bool to bool is no copy: it gives 0 or 1, whatever byte the input held.
  bool is_copy() const { return !has_options() && from == to && to != DType::b8; }
  DType compute_type() const { return compute_dtype(from, to, scaling != Scaling::none); }
};

}  // namespace torchops::detail
