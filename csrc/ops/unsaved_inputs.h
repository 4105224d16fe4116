// Keeps autograd from saving the inputs of a transform that its backward does not read.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>

#include "program.h"

namespace torchops::detail::ops {

// The inputs whose values the backward does not read, such as those of a linear function. Only
// their layouts are saved. The backward gets uninitialised tensors in their place, and never
// touches that memory.
struct UnsavedInputs {
  IndexSet inputs;
  at::Device device = at::kCPU;

  UnsavedInputs(Program& program, TensorList given, const IndexSet& tracked) {
    if (at::areAnyTensorSubclassLike(given)) return;
    const auto is_worth_it = [](const Tensor& x) { return x.dim() != 0 && has_data(x); };
    inputs = indices_where(given, is_worth_it) & ~program.read_by_backward(tracked);
    for (size_t i = 0; i < given.size(); ++i) {
      if (inputs[i]) device = given[i].device();
    }
  }

  // Returns `given` with the unsaved inputs replaced by meta tensors. If there are any, `held` owns
  // the returned list.
  TensorList without_data(TensorList given, Tensors& held) const {
    if (inputs.none()) return given;
    for (const Tensor& x : given) {
      held.push_back(inputs[held.size()] ? Tensor(at::detail::empty_strided_meta(
                                               x.sizes(), x.strides(), x.scalar_type()))
                                         : x);
    }
    return held;
  }

  Tensors restored(Tensors saved) const {
    for (size_t i = 0; i < saved.size(); ++i) {
      Tensor& x = saved[i];
      if (inputs[i])
        x = at::empty_strided_symint(x.sym_sizes(), x.sym_strides(), x.options().device(device));
    }
    return saved;
  }
};

}  // namespace torchops::detail::ops
