// Builds an iteration space from tensors, which are broadcast to its shape by torch's rules.
#pragma once

#include "../engine/iter_space.h"
#include "tensors.h"

namespace torchops::detail::ops {

struct TensorSpace : IterSpace {
  // `all_contiguous` promises that every operand is contiguous and has this shape, so the space
  // starts out 1-d. Finding that the dimensions merge would take a tenth of the host's time for a
  // tensor list.
  explicit TensorSpace(at::IntArrayRef shape, bool all_contiguous = false)
      : shape_(shape), all_contiguous_(all_contiguous) {
    if (all_contiguous) add_dim(c10::multiply_integers(shape));
    for (auto size = shape.rbegin(); !all_contiguous && size != shape.rend(); ++size) {
      if (*size != 1) add_dim(*size);
    }
  }

  void add_tensor(Role role, const Tensor& x) {
    set_strides(add(role, address_of(x, role), x.element_size()), x.sizes(), x.strides());
  }
  void add_positions(at::IntArrayRef sizes, at::IntArrayRef strides, u64 first = 0) {
    set_strides(add(Role::position, first, 1), sizes, strides);
  }
  void add_immediate(u64 value = 0) { add(Role::immediate, value, 0); }

 private:
  void set_strides(Operand& x, at::IntArrayRef sizes, at::IntArrayRef strides) {
    if (all_contiguous_) return void(x.stride[0] = x.size);
    int d = 0;
    for (size_t back = 1; back <= sizes.size(); ++back) {
      if (shape_[shape_.size() - back] == 1) continue;
      const size_t own = sizes.size() - back;
      x.stride[d++] = sizes[own] == 1 ? 0 : strides[own] * x.size;
    }
  }

  at::IntArrayRef shape_;
  bool all_contiguous_;
};

}  // namespace torchops::detail::ops
