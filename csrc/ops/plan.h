// Finds the plan for one call of a program with axes, and builds its kernels' iteration spaces.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

class PlannedCall {
 public:
  // Throws, before anything is written, if the call cannot run.
  PlannedCall(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs);

  Plan& plan() const { return *plan_; }
  i64 extent(int index) const { return extents_[index]; }

  // `buffers` holds the plan's buffers. If it is empty, as when a call is only explained, they get
  // the address 0.
  void make_space(const Plan::Kernel& kernel, TensorList buffers, RowSpace& space) const;

  // Returns one of the plan's tensors.
  const Tensor& tensor(size_t index, TensorList buffers) const;

 private:
  TensorList inputs_, outs_;
  Extents extents_;
  Plan* plan_;
};

}  // namespace torchops::detail::ops
