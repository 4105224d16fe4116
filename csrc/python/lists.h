// Loops over the items of transform_many and the optimizers, which in Python would take longer than
// the kernels.
#pragma once

#include "arguments.h"
#include "guards.h"

namespace torchops::detail::ops {

// Returns the key by which group_by_kind groups a value: a tensor's class, dtype, device, layout
// and, with `by_rank`, rank; the type of an int or a float; and the identity of anything else.
inline std::pair<const void*, u64> kind_of(PyObject* value, bool by_rank) {
  if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) return {Py_TYPE(value), 1};
  if (!is_tensor(value)) return {value, 0};
  const Tensor& x = THPVariable_Unpack(value);
  const at::Device device = x.device();
  const u64 rank = by_rank ? x.dim() : 0;
  return {Py_TYPE(value), rank << 32 | u64(x.layout()) << 24 | u64(x.scalar_type()) << 16 |
                              u64(device.type()) << 8 | u8(device.index())};
}

// Groups the items of equally long lists, so that a group's items have the same kind_of in every
// list. Returns for each group its items' indices, offset by `first`, and its part of each list.
inline py::list group_by_kind(const std::vector<py::tuple>& lists, size_t first, bool by_rank) {
  using Kinds = std::vector<std::pair<const void*, u64>>;
  std::map<Kinds, size_t> numbers;
  std::vector<std::vector<size_t>> groups;
  Kinds kinds;
  for (size_t at = 0; at < lists.at(0).size(); ++at) {
    kinds.clear();
    for (const py::tuple& list : lists) kinds.push_back(kind_of(list[at].ptr(), by_rank));
    const size_t number = numbers.try_emplace(kinds, groups.size()).first->second;
    (number < groups.size() ? groups[number] : groups.emplace_back()).push_back(at);
  }
  py::list sorted;
  for (const std::vector<size_t>& members : groups) {
    const auto gathered = [&](auto value_at) {
      py::tuple values(members.size());
      for (size_t at = 0; at < members.size(); ++at) values[at] = value_at(members[at]);
      return values;
    };
    py::list parts;
    for (const py::tuple& list : lists)
      parts.append(gathered([&](size_t at) { return py::object(list[at]); }));
    sorted.append(py::make_tuple(gathered([&](size_t at) { return py::int_(first + at); }), parts));
  }
  return sorted;
}

// Adds 1 to each of an optimizer's step counts; torch's _foreach_add_ takes a microsecond for each
// CPU tensor. Returns false, having changed nothing, unless all are 0-d float64 CPU tensors.
inline bool increment_steps(py::handle given) {
  BorrowedList listed;
  if (!read(given, listed)) return false;
  const TensorList counts = listed;
  for (const Tensor& x : counts) {
    if (!is_number(x) || x.scalar_type() != at::kDouble || !has_data(x)) return false;
  }
  for (const Tensor& x : counts) *x.mutable_data_ptr<double>() += 1;
  return true;
}

inline void bind_lists(py::module_& module) {
  module.def("group_by_kind", torch::wrap_pybind_function(group_by_kind));
  module.def("increment_steps", increment_steps);
}

}  // namespace torchops::detail::ops
