// A scheme is a quantisation format together with a call's options. Python checks the options and
// writes the scheme's programs on first use, and quantize and dequantize run those.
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
  // `dtypes` holds x's dtype for quantize, and those of the result, data and scale for dequantize.
  c10::ArrayRef<ScalarType> dtypes;
};

struct Scheme {
  ScalarType data, scale;
  // `block` is a block's rows and columns, where -1 means the whole dimension. It is empty if the
  // whole tensor has one scale.
  std::vector<i64> block;
  // `pairs` means that a byte of data holds two 4-bit elements.
  bool pairs, has_tensor_scale, has_zero_point, by_columns, is_swizzled, is_stochastic;
  // These are program texts, and are empty where they do not apply. `along_rows` does the whole job
  // in the row kernel. `given_largest` is for the block-quantisation kernel. `largest`, `scale` and
  // `given_scale` are the three steps of the general path.
  struct {
    std::string along_rows, given_largest, largest, scale, given_scale;
  } programs;

  static std::shared_ptr<const Scheme> find(const SchemeRequest& request);

  // Returns a block's size along dimension `back`, counted from the last, or -1 for all of it.
  i64 block_at(size_t back) const { return block.empty() ? -1 : back < 2 ? block[1 - back] : 1; }
};

namespace python {
void describe(const SchemeRequest& request, Scheme& scheme);  // defined in python/schemes.h
}

}  // namespace torchops::detail::ops
