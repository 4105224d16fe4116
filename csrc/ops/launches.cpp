// Groups an elementwise program's outputs into launches, and lays each launch's operands over its
// iteration space.
#include "launches.h"

namespace torchops::detail::ops {

Launches::Launches(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs,
                   bool (*is_passed_in_slot)(const Tensor&))
    : shapes_(shapes), inputs_(inputs), outs_(outs) {
  const IndexSet scalar_inputs = indices_where(inputs, is_passed_in_slot);
  const auto extent = [&](size_t j) { return std::pair(outs[j].numel(), outs[j].dim()); };
  for (IndexSet done; done.count() < outs.size();) {
    size_t lead = outs.size();
    for (size_t j = 0; j < outs.size(); ++j) {
      if (!done[j] && (lead == outs.size() || extent(j) > extent(lead))) lead = j;
    }
    const at::IntArrayRef shape = outs[lead].sizes();
    const IndexSet alike = indices_where(outs, [&](const Tensor& x) { return x.sizes() == shape; });
    done |= alike;
    if (outs[lead].numel() != 0) jobs.push_back({&program.launch({alike, scalar_inputs}), shape});
  }
}

void Launches::make_space(const Job& job, IterSpace& space) const {
  for (auto size = job.shape.rbegin(); size != job.shape.rend(); ++size) {
    if (*size != 1) space.add_dim(*size);
  }
  // The results' layouts cover every operand, so each broadcasts to the job's shape.
  const auto set_strides = [&](Operand& x, at::IntArrayRef sizes, at::IntArrayRef strides) {
    for (size_t back = 1, d = 0; back <= sizes.size(); ++back) {
      const size_t own = sizes.size() - back;
      if (job.shape[job.shape.size() - back] != 1)
        x.stride[d++] = sizes[own] == 1 ? 0 : strides[own] * x.size;
    }
  };
  for (const Launch::Operand& x : job.launch->operands) {
    if (x.role == Role::position) {
      const Layout dense = elementwise_layout({shapes_.layouts[x.index]});
      set_strides(space.add(x.role, 0, 1), C10_AS_INTARRAYREF_SLOW(dense.sizes),
                  C10_AS_INTARRAYREF_SLOW(dense.strides));
    } else {
      const Tensor& tensor = (x.role == Role::output ? outs_ : inputs_)[x.index];
      set_strides(space.add(x.role, address_of(tensor, x.role), x.element_size), tensor.sizes(),
                  tensor.strides());
    }
  }
  space.simplify();
}

}  // namespace torchops::detail::ops
