// One checked call of a program, on which transform and transform_many build.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

// Gives their device. The `checked` ones have been through check_tensor.
at::Device check_inputs(const Program& program, TensorList inputs, const IndexSet& checked = {});

inline Argument out_name(TensorList outs, i64 j) {
  return {"transform", "out", outs.size() > 1 ? j : -1};
}

struct Transform {
  Transform(std::shared_ptr<Program> found, TensorList inputs);

  Tensors allocate(bool as_meta = false) const;
  // All but their overlap.
  void check_outs(TensorList outs) const;

  std::shared_ptr<Program> program;
  TensorList inputs;
  at::Device device;
  Shapes shapes;
};

}  // namespace torchops::detail::ops
