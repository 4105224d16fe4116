// Collects the facts of a call from which a plan computes its sizes and strides, and turns those
// into iteration spaces. torchops/_program/plan/extents.py reads the facts in the same order:
// - for each layout, its rank and its sizes;
// - for each input and output, its strides and its address;
// - for each input, the output that overwrites it, or kNotOverwritten, or kPassedByValue;
// - for each layout that numbers elements for random bits, the strides of those numbers.
#include "plan.h"

#include "device.h"
#include "scatter_add.h"

namespace torchops::detail::ops {
namespace {

constexpr i64 kNotOverwritten = -1, kPassedByValue = -2;

bool is_same_memory(const Tensor& a, const Tensor& b) {
  if (!has_data(a) || !has_data(b))
    return a.is_alias_of(b) && a.storage_offset() == b.storage_offset();
  return a.const_data_ptr() == b.const_data_ptr() && a.numel() != 0 && b.numel() != 0;
}

// Returns the index of the output that overwrites input `x`, or a negative number.
i64 overwriting_output(const Tensor& x, TensorList outs) {
  if (is_number(x)) return kPassedByValue;
  for (size_t j = 0; j < outs.size(); ++j) {
    if (is_same_memory(outs[j], x)) return j;
  }
  return kNotOverwritten;
}

}  // namespace

const Tensor& PlanTensors::operator[](size_t index) const {
  if (index < inputs.size()) return inputs[index];
  index -= inputs.size();
  return index < outs.size() ? outs[index] : buffers[index - outs.size()];
}

PlannedCall::PlannedCall(Program& program, const Shapes& shapes, TensorList inputs,
                         TensorList outs) {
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
  for (const Tensor& x : inputs) extents_.push_back(overwriting_output(x, outs));
  for (const int layout : program.random_layouts)
    append(elementwise_layout({shapes.layouts[layout]}).strides);
  plan_ = &program.plan(extents_);
}

i64 PlannedCall::buffer_bytes() const {
  i64 bytes = 0;
  for (const Plan::Buffer& buffer : plan_->buffers) bytes += extent(buffer.bytes);
  return bytes;
}

at::DimVector PlannedCall::arguments(const Plan::Kernel& kernel) const {
  at::DimVector values;
  for (const int index : kernel.arguments) values.push_back(extent(index));
  return values;
}

void PlannedCall::prepare(size_t step, TensorList inputs, TensorList outs, Tensors& buffers,
                          at::Device device) const {
  buffers.resize(plan_->buffers.size());
  for (size_t b = 0; b < buffers.size(); ++b) {
    const auto [bytes, first, last] = plan_->buffers[b];
    if (int(step) == first) buffers[b] = allocate(extent(bytes), 1, at::kByte, device);
    if (int(step) == last + 1) buffers[b].reset();
  }
  const PlanTensors tensors{inputs, outs, buffers};
  const Plan::Kernel& kernel = plan_->kernels[step];
  for (const int index : kernel.padded) tensors[index].view(at::kByte).zero_();
  for (const Plan::Scatter& x : kernel.scatters) {
    const auto [batch, count, rows, width] = x.sizes;
    scatter_add(tensors[x.terms].view(x.dtype), tensors[x.indices].view(at::kLong),
                tensors[x.sums].view(x.dtype),
                {extent(batch), extent(count), extent(rows), extent(width)});
  }
}

void PlannedCall::make_space(const Plan::Kernel& kernel, const PlanTensors& tensors,
                             RowSpace& space) const {
  const Launch& launch = kernel.launch;
  for (const int length : kernel.loops) space.length[space.loops++] = extent(length);
  space.add_dim(space.longest());
  for (const int size : kernel.sizes) space.add_dim(extent(size));
  for (const Launch::Operand& x : launch.operands) {
    const std::vector<int>& address = kernel.addresses[space.count];
    const u64 base = tensors.base_of(x);
    space.segment[space.count] = x.segment;
    Operand& added = space.add(x.role, base + extent(address[0]) * x.element_size, x.element_size);
    for (int d = 0; d < space.rank; ++d) added.stride[d] = extent(address[d + 1]) * x.element_size;
  }
  if (!launch.uses_row_kernel) return space.simplify();

  space.quant_group_size = launch.quant_group_size;
  space.quant_group_reductions = launch.quant_group_reductions;
  space.reductions = launch.reductions;
  space.plans_as_backward = launch.plans_as_backward;
  space.in_place = launch.in_place;
  space.syncs_before_stores = launch.syncs_before_stores;
  space.may_transpose = launch.may_transpose;
  int lead = 0;
  while (lead < space.count - 1 && (space.is_cross_row(lead) || !space.is_packed(lead))) ++lead;
  space.arrange(lead, launch.may_join_rows || space.may_join_rows());
}

}  // namespace torchops::detail::ops
