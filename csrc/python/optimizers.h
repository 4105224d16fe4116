// An optimizer's loops over its parameters, which in Python would take longer than the kernels.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "../engine/cuda/counts.h"
#include "../ops/device.h"
#include "arguments.h"
#include "guards.h"

namespace torchops::detail::ops {

inline const Tensor& tensor_in(py::handle value) {
  TORCH_CHECK_TYPE(is_tensor(value.ptr()), "torchops: expected a tensor, got ",
                   Py_TYPE(value.ptr())->tp_name);
  return THPVariable_Unpack(value.ptr());
}

// Returns, for each name, a tuple of every parameter's state of that name, or None where it has
// none. The parameters are found by identity, because a tensor's hash is a call into Python.
inline py::list state_columns(const py::tuple& params, const py::object& state,
                              const py::tuple& names) {
  const py::dict all(state);
  ska::flat_hash_map<PyObject*, PyObject*> states(2 * all.size());
  for (const auto& [param, own] : all) states[param.ptr()] = own.ptr();
  std::vector<py::tuple> columns;
  for (size_t k = 0; k < names.size(); ++k) columns.emplace_back(params.size());
  size_t at = 0;
  for (const py::handle param : params) {
    PyObject* const own = states[param.ptr()];
    TORCH_CHECK_TYPE(!own || PyDict_Check(own), "torchops: a parameter's state must be a dict");
    for (size_t k = 0; k < columns.size(); ++k) {
      PyObject* const x = own ? PyDict_GetItem(own, PyTuple_GET_ITEM(names.ptr(), k)) : nullptr;
      PyTuple_SET_ITEM(columns[k].ptr(), at, Py_NewRef(x ? x : Py_None));
    }
    ++at;
  }
  return py::cast(columns);
}

// Tells for each tensor whether it has at least `count` elements.
inline py::tuple have_elements(const py::tuple& tensors, i64 count) {
  py::tuple answers(tensors.size());
  size_t at = 0;
  for (const py::handle x : tensors)
    PyTuple_SET_ITEM(answers.ptr(), at++, PyBool_FromLong(tensor_in(x).numel() >= count));
  return answers;
}

// Returns the tensors' highest rank, and the indices of those that are not contiguous.
inline std::pair<i64, std::vector<size_t>> rank_and_strided(const py::tuple& tensors) {
  std::pair<i64, std::vector<size_t>> found;
  size_t at = 0;
  for (const py::handle each : tensors) {
    const Tensor& x = tensor_in(each);
    found.first = std::max<i64>(found.first, x.dim());
    if (!x.is_contiguous()) found.second.push_back(at);
    ++at;
  }
  return found;
}

// Adds 1 to each step count, unless the float32 `skips` on their device is given and is not 0.
// torch's _foreach_add_ takes up to a microsecond for each. Returns false, having changed nothing,
// unless all are plain 0-d float64 tensors on one device.
inline bool increment_steps(py::handle given, const OptionalTensor& skips) {
  BorrowedList listed;
  if (!read(given, listed) || (skips && !has_data(*skips))) return false;
  const TensorList counts = listed;
  const at::Device device = counts.at(0).device();
  std::vector<f64*> addresses;
  for (const Tensor& x : counts) {
    if (x.dim() != 0 || x.device() != device || x.scalar_type() != at::kDouble || !has_data(x))
      return false;
    addresses.push_back(x.mutable_data_ptr<f64>());
  }
  const f32* const is_skipped = skips ? skips->const_data_ptr<f32>() : nullptr;
  if constexpr (kHasCuda) {
    if (device.is_cuda())
      return cuda::increment_counts(addresses, is_skipped, OnDevice(device).stream), true;
  }
  if (!device.is_cpu()) return false;
  for (f64* const count : addresses) *count += !is_skipped || *is_skipped == 0;
  return true;
}

inline void bind_optimizers(py::module_& module) {
  module.def("state_columns", torch::wrap_pybind_function(state_columns));
  module.def("have_elements", torch::wrap_pybind_function(have_elements));
  module.def("rank_and_strided", torch::wrap_pybind_function(rank_and_strided));
  module.def("increment_steps", torch::wrap_pybind_function(increment_steps));
}

}  // namespace torchops::detail::ops
