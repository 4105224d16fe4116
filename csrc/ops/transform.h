// One checked call of a program, on which transform and transform_many build.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

// Gives their device.
at::Device check_inputs(const Program& program, TensorList inputs);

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
