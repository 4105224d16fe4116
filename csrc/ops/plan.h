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
  // Returns the address of an operand's tensor, or 0 if it has none here.
  u64 base_of(const Launch::Operand& x) const {
    const bool has_memory = x.role != Role::position && size_t(x.index) < size();
    return has_memory ? address_of((*this)[x.index], x.role) : 0;
  }
};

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

  void make_space(const Plan::Kernel& kernel, const PlanTensors& tensors, RowSpace& space) const;

 private:
  i64 extent(int index) const { return extents_[index]; }

  Extents extents_;
  Plan* plan_;
};

}  // namespace torchops::detail::ops
