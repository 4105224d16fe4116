// A format with its options, as quantize and dequantize need it. Python checks the options and
// writes the programs, once each (torchops/_program/schemes.py).
#pragma once

#include <memory>

#include "operators.h"

namespace torchops::detail::ops {

struct SchemeRequest {
  Text format;
  at::OptionalIntArrayRef block;
  OptionalText scale_rounding;
  Text scale_layout, rounding;
  bool has_tensor_scale;
  c10::ArrayRef<ScalarType> dtypes;  // of x; or of dequantize's result, data and scale
};

struct Scheme {
  ScalarType data, scale;
  std::vector<i64> block;  // rows and columns, where -1 is all; or nothing, for the whole tensor
  bool pairs, has_tensor_scale, by_columns, is_swizzled, is_stochastic;
  // As in torchops/_program/quantisation.py. Those that do not apply are empty.
  struct {
    std::string along_rows, given_largest, largest, scale, given_scale;
  } programs;

  static std::shared_ptr<const Scheme> find(const SchemeRequest& request);

  // The elements that a block takes of a dimension, counted from the last; -1 for all.
  i64 block_at(size_t back) const { return block.empty() ? -1 : back < 2 ? block[1 - back] : 1; }
};

namespace python {
void describe(const SchemeRequest& request, Scheme& scheme);  // in python/schemes.h
}

}  // namespace torchops::detail::ops
