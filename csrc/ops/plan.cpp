// Collects the facts of a call from which a plan computes its sizes and strides, and turns those
// into iteration spaces. torchops/_program/plan/extents.py reads the facts in the same order:
// - for each layout, its rank and its sizes;
// - for each input and output, its strides and its address;
// - for each input, the output that overwrites it, or kNotOverwritten, or kPassedByValue;
// - for each layout that numbers elements for random bits, the strides of those numbers.
#include "plan.h"

namespace torchops::detail::ops {
namespace {

constexpr i64 kNotOverwritten = -1, kPassedByValue = -2;

bool is_same_memory(const Tensor& a, const Tensor& b) {
  if (!has_data(a) || !has_data(b))
    return a.is_alias_of(b) && a.storage_offset() == b.storage_offset();
  return a.const_data_ptr() == b.const_data_ptr() && a.numel() != 0 && b.numel() != 0;
}

}  // namespace

PlannedCall::PlannedCall(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs)
    : inputs_(inputs), outs_(outs) {
  const auto append = [&](at::SymIntArrayRef values) {
    for (const c10::SymInt& x : values) extents_.push_back(x.expect_int());
  };
  for (const Layout* x : shapes.layouts) extents_.push_back(x->rank()), append(x->sizes);
  for (const TensorList tensors : {inputs, outs}) {
    for (const Tensor& x : tensors) {
      append(x.sym_strides());
      extents_.push_back(address_of(x, Role::input));
    }
  }
  for (const Tensor& x : inputs) {
    const auto overwrites = [&](const Tensor& out) { return is_same_memory(out, x); };
    const size_t j = std::find_if(outs.begin(), outs.end(), overwrites) - outs.begin();
    extents_.push_back(is_number(x) ? kPassedByValue : j < outs.size() ? j : kNotOverwritten);
  }
  for (const int layout : program.random_layouts)
    append(elementwise_layout({shapes.layouts[layout]}).strides);
  plan_ = &program.plan(extents_);
}

const Tensor& PlannedCall::tensor(size_t index, TensorList buffers) const {
  if (index < inputs_.size()) return inputs_[index];
  index -= inputs_.size();
  return index < outs_.size() ? outs_[index] : buffers[index - outs_.size()];
}

void PlannedCall::make_space(const Plan::Kernel& kernel, TensorList buffers,
                             RowSpace& space) const {
  const Launch& launch = kernel.launch;
  for (const int length : kernel.loops) space.length[space.loops++] = extent(length);
  space.add_dim(space.longest());
  for (const int size : kernel.sizes) space.add_dim(extent(size));
  const size_t tensors = inputs_.size() + outs_.size() + buffers.size();
  for (const Launch::Operand& x : launch.operands) {
    const std::vector<int>& address = kernel.addresses[space.count];
    const bool has_memory = x.role != Role::position && size_t(x.index) < tensors;
    const u64 base = has_memory ? address_of(tensor(x.index, buffers), x.role) : 0;
    space.segment[space.count] = x.segment;
    Operand& added = space.add(x.role, base + extent(address[0]) * x.element_size, x.element_size);
    for (int d = 0; d < space.rank; ++d) added.stride[d] = extent(address[d + 1]) * x.element_size;
  }
  if (!launch.uses_row_kernel) return space.simplify();

  space.quant_group_size = launch.quant_group_size;
  space.reduces_quant_groups = launch.reduces_quant_groups;
  space.reductions = launch.reductions;
  space.plans_as_backward = launch.plans_as_backward;
  space.in_place = launch.in_place;
  space.may_transpose = launch.may_transpose;
  int lead = 0;
  while (lead < space.count - 1 && (space.is_cross_row(lead) || !space.is_packed(lead))) ++lead;
  space.arrange(lead, launch.may_join_rows || space.may_join_rows());
}

}  // namespace torchops::detail::ops
