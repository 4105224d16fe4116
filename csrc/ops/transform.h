// The checks, shape inference and allocation for one call of a program, which transform and
// transform_many share.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

// Checks the inputs against the program, and returns their device. Those in `checked` have already
// passed check_tensor.
at::Device check_inputs(const Program& program, TensorList inputs, const IndexSet& checked = {});

inline Argument out_name(TensorList outs, i64 j) {
  return {"transform", "out", outs.size() > 1 ? j : -1};
}

struct Transform {
  Transform(std::shared_ptr<Program> found, TensorList inputs);

  Tensors allocate(bool as_meta = false) const;
  // Checks the outputs' count, shapes, dtypes and device, but not their overlap.
  void check_outs(TensorList outs) const;

  std::shared_ptr<Program> program;
  TensorList inputs;
  at::Device device;
  Shapes shapes;
};

}  // namespace torchops::detail::ops
