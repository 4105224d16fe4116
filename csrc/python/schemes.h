// The call into Python with which quantize and dequantize get a scheme and its programs.
#pragma once

#include "../ops/scheme.h"
#include "compiler.h"

namespace torchops::detail::ops {

void python::describe(const SchemeRequest& r, Scheme& scheme) {
  const py::gil_scoped_acquire gil;
  const auto block = r.block ? std::optional(r.block->vec()) : std::nullopt;
  const py::tuple answer =
      service().attr("scheme")(r.format, block, r.scale_rounding, r.scale_layout, r.rounding,
                               r.has_tensor_scale, r.dtypes.vec());
  const py::object made = answer[0], format = made.attr("format");
  scheme.data = format.attr("data").cast<ScalarType>();
  scheme.scale = format.attr("scale").cast<ScalarType>();
  scheme.pairs = format.attr("pairs").cast<bool>();
  scheme.has_tensor_scale = format.attr("has_tensor_scale").cast<bool>();
  scheme.has_zero_point = format.attr("has_zero_point").cast<bool>();
  scheme.block = made.attr("block").cast<std::vector<i64>>();
  scheme.by_columns = r.scale_layout == "columns",
  scheme.is_swizzled = r.scale_layout == "swizzled";
  scheme.is_stochastic = made.attr("is_stochastic").cast<bool>();
  const auto text = [&](const char* name) { return answer[1].attr(name).cast<std::string>(); };
  scheme.programs = {text("along_rows"), text("given_largest"), text("largest"), text("scale"),
                     text("given_scale")};
}

}  // namespace torchops::detail::ops
