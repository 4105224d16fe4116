// An optimizer's step counts, which torch keeps as a 0-d CPU tensor for each parameter.
#pragma once

#include "arguments.h"

namespace torchops::detail::ops {

// Adds 1 to each. torch's _foreach_add_ takes a microsecond for each CPU tensor, which is half of
// what the rest of a step takes. Returns false, having done nothing, for any other kind of tensor.
inline bool count_up(py::handle given) {
  BorrowedList listed;
  if (!read(given, listed)) return false;
  const TensorList counts = listed;
  for (const Tensor& x : counts) {
    if (!is_number(x) || x.scalar_type() != at::kFloat || !has_data(x)) return false;
  }
  for (const Tensor& x : counts) *x.mutable_data_ptr<float>() += 1;
  return true;
}

}  // namespace torchops::detail::ops
