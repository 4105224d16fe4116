// Finds the plan for one call of a program with axes, and builds its kernels' iteration spaces.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

// The tensors that a plan numbers, in that order. `buffers` may be empty, as when a call is only
// explained.
struct PlanTensors {
  TensorList inputs, outs, buffers;

  size_t size() const { return inputs.size() + outs.size() + buffers.size(); }
  const Tensor& operator[](size_t index) const;
};

// Returns the index of the output that overwrites input `x`, or a negative number.
i64 overwriting_output(const Tensor& x, TensorList outs);

// A plan with the sizes and strides of one call. It also serves other tensors that differ from that
// call's only in their addresses, if those are aligned alike.
class PlannedCall {
 public:
  // Throws, before anything is written, if the call cannot run.
  PlannedCall(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs);

  Plan& plan() const { return *plan_; }
  i64 buffer_bytes() const;

  // Returns the values of the functor's last slots.
  at::DimVector arguments(const Plan::Kernel& kernel) const;

  // Does what must precede kernel `step`, once the earlier ones are launched: it allocates and
  // frees `buffers`, zeroes padding, and runs scatter-adds.
  void prepare(size_t step, TensorList inputs, TensorList outs, Tensors& buffers,
               at::Device device) const;

  // A buffer that `tensors` lacks gets the address 0.
  void make_space(const Plan::Kernel& kernel, const PlanTensors& tensors, RowSpace& space) const;

 private:
  i64 extent(int index) const { return extents_[index]; }

  Extents extents_;
  Plan* plan_;
};

}  // namespace torchops::detail::ops
