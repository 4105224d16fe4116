// Builds the iteration spaces over a tensor's quantisation blocks, and launches programs on them.
#include "blocked.h"

#include <ATen/ExpandUtils.h>

#include "scale_layouts.h"

namespace torchops::detail::ops {

i64 BlockedTensor::block_of(int d) const {
  const i64 block = scheme_.block_at(elements_.dim() - 1 - d);
  return block < 0 ? elements_.size(d) : std::min<i64>(block, elements_.size(d));
}

BlockedTensor::BlockedOperand BlockedTensor::view_of(Role role, const Tensor& x,
                                                     bool is_per_block) const {
  BlockedOperand view{role, address_of(x, role), int(x.element_size()),
                      at::DimVector(elements_.dim(), 0), is_per_block};
  for (int d = 0; x.dim() == elements_.dim() && d < x.dim(); ++d)
    view.strides[d] = x.stride(d) * view.size;
  return view;
}

// Input 1 and output 1 have an entry for each block. Positions number the elements as a dense
// tensor with the dimension order of `elements_` would.
BlockedTensor::BlockedOperands BlockedTensor::views_of(const Launch& launch, TensorList inputs,
                                                       TensorList outs) const {
  BlockedOperands views;
  for (const Launch::Operand& x : launch.operands) {
    if (x.role != Role::position) {
      views.push_back(
          view_of(x.role, (x.role == Role::output ? outs : inputs)[x.index], x.index == 1));
    } else if (elements_.is_non_overlapping_and_dense()) {
      views.push_back({x.role, 0, 1, at::DimVector(elements_.strides()), false});
    } else {
      const auto dense = at::infer_dense_strides(elements_.sizes(), elements_.strides());
      views.push_back({x.role, 0, 1, at::DimVector(at::IntArrayRef(dense)), false});
    }
  }
  return views;
}

// Calls `visit` with an iteration space for each region of equally sized blocks. The full blocks
// are one region, and the short blocks at the ends of the last two dimensions make up to three
// more. Each dimension of the tensor becomes two: one within a block, and one across the blocks.
template <class Visit>
void BlockedTensor::each_region(const BlockedOperands& views, const Visit& visit) const {
  for (int edges = 0; edges < 4; ++edges) {
    RowSpace space;
    for (const BlockedOperand& x : views) space.add(x.role, x.address, x.size);
    bool is_empty = edges >> std::min<i64>(elements_.dim(), 2);
    for (int d = elements_.dim() - 1, rest = edges; d >= 0 && !is_empty; --d, rest /= 2) {
      const i64 block = block_of(d), whole = elements_.size(d) / block;
      const i64 within = rest % 2 ? elements_.size(d) % block : block,
                across = rest % 2 ? 1 : whole;
      is_empty = within == 0;
      const int inner = within > 1 ? space.add_dim(within) : -1;
      const int outer = across > 1 ? space.add_dim(across) : -1;
      for (int k = 0; k < space.count; ++k) {
        const BlockedOperand& x = views[k];
        const i64 step = x.is_per_block ? x.strides[d] : x.strides[d] * block;
        space.operand[k].address += rest % 2 * whole * step;
        if (inner >= 0 && !x.is_per_block) space.operand[k].stride[inner] = x.strides[d];
        if (outer >= 0) space.operand[k].stride[outer] = step;
      }
    }
    if (!is_empty) visit(space);
  }
}

// The program reduces its first input to the shape of its second, which is also the output. Each
// region is passed as a view in which a dimension has become two: across the blocks, and within
// one.
void BlockedTensor::find_abs_max(const Tensor& largest) {
  const auto reduce = [&](const Tensor& x, const Tensor& out) {
    transform_out({x, out}, scheme_.programs.largest, out);
  };
  if (largest.dim() == 0) return reduce(elements_, largest);
  if (elements_.numel() == 0) return void(largest.zero_());
  const auto in_blocks = [&](const Tensor& x, int d, bool is_edge, bool is_per_block) {
    const i64 block = block_of(d), whole = elements_.size(d) / block,
              each = is_per_block ? 1 : block;
    return is_edge ? x.slice(d, whole * each).unsqueeze(d)
                   : x.slice(d, 0, whole * each).unflatten(d, {whole, each});
  };
  const int last = elements_.dim() - 1;
  for (int edges = 0; edges < (last ? 4 : 2); ++edges) {
    // The extra dimension tells the planner that this is no reduction of rows, whose order is
    // fixed.
    Tensor x = elements_, out = largest;
    for (int d = last, rest = edges; d >= std::max(last - 1, 0); --d, rest /= 2)
      x = in_blocks(x, d, rest % 2, false), out = in_blocks(out, d, rest % 2, true);
    if (x.numel() != 0) reduce(x.unsqueeze(0), out);
  }
}

void BlockedTensor::map(const std::string& text, TensorList inputs, const Tensor& out) {
  if (elements_.numel() == 0) return;
  const auto program = Program::find(text);
  Launch& launch = program->launch({1, indices_where(inputs, is_number)});
  launcher_.set_numbers(*program, inputs);
  each_region(views_of(launch, inputs, out), [&](RowSpace& space) {
    space.simplify();
    launcher_.run(launch, space);
  });
}

bool BlockedTensor::try_block_quant(TensorList given, const Tensor& data, const Tensor& scale) {
  const int last = elements_.dim() - 1;
  Tensors inputs = given.vec();
  // The kernel finds the largest magnitudes itself, so `scale` only fills that input's place.
  inputs.insert(inputs.begin() + 1, scale);
  const auto program = Program::find(scheme_.programs.given_largest);
  Launch& launch = program->launch({0b11, indices_where(inputs, is_number)});
  launcher_.set_numbers(*program, inputs);

  cuda::BlockQuantSpace space;
  const BlockedOperands views = views_of(launch, inputs, {data, scale});
  for (const BlockedOperand& x : views) space.add(x.role, x.address, x.size);
  for (int d = last; d >= 0; --d) {
    if (d < last - 1 && elements_.size(d) == 1) continue;
    const int added = space.add_dim(elements_.size(d));
    for (int k = 0; k < space.count; ++k) space.operand[k].stride[added] = views[k].strides[d];
  }
  space.block[0] = block_of(last), space.block[1] = block_of(last - 1);
  space.pairs = scheme_.pairs;
  if ((space.swizzles = scheme_.is_swizzled)) {
    const i64 columns = ceil_div(space.size[0], space.block[0]);
    space.operand[cuda::BlockQuantParams::kScale].stride[1] = swizzled_band(columns);
    clear_padding(scale, space.size[1] * columns);
  }
  space.merge_matrices();
  return launcher_.try_block_quant(launch, space);
}

}  // namespace torchops::detail::ops
