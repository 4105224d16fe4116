// What a cast does to each element, in the form that the kernels take.
#pragma once

#include "../numeric/dtype.h"

namespace torchops::detail {

// The operands of a cast's iteration space. Those that a rule does not use are immediates.
enum CastOperand { kCastOut, kCastIn, kCastScale, kCastPosition, kCastOperands };

enum class Scaling : u8 {
  none,
  number,  // the scale operand is an immediate: the bits of a value of the compute type
  tensor,
};

struct CastRule {
  DType from, to;
  DType scale_type = DType::f32;
  Scaling scaling = Scaling::none;
  bool saturate = false;
  bool stochastic = false;
  u64 seed = 0;
  const u64* seed_address = nullptr;  // read instead of `seed`, where it is set

  bool has_options() const { return scaling != Scaling::none || saturate || stochastic; }
  // A cast to bool gives 0 or 1, whatever byte a bool held.
  bool is_copy() const { return !has_options() && from == to && to != DType::b8; }
  DType compute_type() const { return compute_dtype(from, to, scaling != Scaling::none); }
};

}  // namespace torchops::detail
