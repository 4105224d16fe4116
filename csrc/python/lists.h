// Groups the items of transform_many and the optimizers, which in Python would take longer than the
// kernels.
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
  Kinds kinds(lists.size());
  const size_t count = lists.at(0).size();
  for (const py::tuple& list : lists) TORCH_CHECK_VALUE(list.size() == count, "unequal lists");
  for (size_t at = 0, number = 0; at < count; ++at) {
    bool is_like_last = at > 0;
    for (size_t k = 0; k < lists.size(); ++k) {
      const auto kind = kind_of(PyTuple_GET_ITEM(lists[k].ptr(), at), by_rank);
      is_like_last &= std::exchange(kinds[k], kind) == kind;
    }
    if (!is_like_last) number = numbers.try_emplace(kinds, groups.size()).first->second;
    (number < groups.size() ? groups[number] : groups.emplace_back()).push_back(at);
  }
  py::list sorted;
  for (const std::vector<size_t>& members : groups) {
    const auto gathered = [&](auto value_at) {
      py::tuple values(members.size());
      for (size_t at = 0; at < members.size(); ++at)
        PyTuple_SET_ITEM(values.ptr(), at, value_at(members[at]).release().ptr());
      return values;
    };
    py::list parts;
    for (const py::tuple& list : lists) {
      const auto item = [&](size_t at) {
        return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(list.ptr(), at));
      };
      parts.append(groups.size() == 1 ? list : gathered(item));
    }
    sorted.append(py::make_tuple(gathered([&](size_t at) { return py::int_(first + at); }), parts));
  }
  return sorted;
}

inline void bind_lists(py::module_& module) {
  module.def("group_by_kind", torch::wrap_pybind_function(group_by_kind));
}

}  // namespace torchops::detail::ops
