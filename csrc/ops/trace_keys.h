// The parts of looking a trace up (torchops/_jit/tracing.py) that run on every call of transform.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace torchops::detail::ops {

// What a trace depends on in its arguments. False if one is neither a tensor nor a number.
inline bool append_signature(std::string& key, const py::tuple& args) {
  key += char(c10::get_default_dtype_as_scalartype());
  for (const py::handle arg : args) {
    if (PyFloat_Check(arg.ptr())) {
      key += "f";
    } else if (PyLong_Check(arg.ptr())) {
      key += PyBool_Check(arg.ptr()) ? "b" : "i";
    } else if (THPVariable_Check(arg.ptr())) {
      const Tensor& x = THPVariable_Unpack(arg.ptr());
      const at::Device device = x.device();
      key += {x.dim() == 0 ? 's' : 't', char(x.scalar_type()), char(device.type()),
              char(device.index())};
    } else {
      return false;
    }
  }
  return true;
}

inline py::object signature(const py::tuple& args) {
  std::string key;
  return append_signature(key, args) ? py::object(py::bytes(key)) : py::none();
}

// Calls `visit` with what each of the function's outer names holds now. `names` has a tuple for
// each: the name, its closure cell or None, and the attributes to follow through modules. False if
// one is unbound.
template <class Visit>
bool each_outer_value(py::handle fn, py::handle names, Visit visit) {
  const auto* function = reinterpret_cast<PyFunctionObject*>(fn.ptr());
  for (const py::handle entry : py::reinterpret_borrow<py::tuple>(names)) {
    PyObject *name = PyTuple_GET_ITEM(entry.ptr(), 0), *cell = PyTuple_GET_ITEM(entry.ptr(), 1);
    PyObject* value = nullptr;
    if (cell != Py_None) {
      value = PyCell_GET(PyTuple_GET_ITEM(function->func_closure, PyLong_AsLong(cell)));
    } else if (PyDict_CheckExact(function->func_globals)) {
      value = PyDict_GetItem(function->func_globals, name);
      if (!value) value = PyDict_GetItem(function->func_builtins, name);
    }
    for (const py::handle attribute :
         py::reinterpret_borrow<py::tuple>(PyTuple_GET_ITEM(entry.ptr(), 2))) {
      if (!value || !PyModule_CheckExact(value)) break;
      value = PyDict_GetItem(PyModule_GetDict(value), attribute.ptr());
    }
    if (!value) return false;
    visit(value);
  }
  return true;
}

inline py::object outer_values(py::handle fn, const py::tuple& names) {
  py::list values;
  return each_outer_value(fn, names, [&](PyObject* value) { values.append(value); })
             ? py::object(values)
             : py::none();
}

// The signature with the identities of the function's code and outer values, or None unless it is
// a bare function whose code is in `names_by_code`.
inline py::object identity_key(py::handle fn, const py::tuple& args, py::handle names_by_code) {
  if (!PyFunction_Check(fn.ptr())) return py::none();
  const auto* function = reinterpret_cast<PyFunctionObject*>(fn.ptr());
  if (function->func_defaults || function->func_kwdefaults ||
      (function->func_dict && PyDict_GET_SIZE(function->func_dict))) {
    return py::none();
  }
  const py::int_ code(reinterpret_cast<uintptr_t>(function->func_code));
  const auto known =
      py::reinterpret_borrow<py::object>(PyDict_GetItem(names_by_code.ptr(), code.ptr()));
  std::string key;
  key.reserve(128);
  const auto append = [&](PyObject* value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof(value));
  };
  append(function->func_code);
  if (!known || !each_outer_value(fn, PyTuple_GET_ITEM(known.ptr(), 0), append) ||
      !append_signature(key, args))
    return py::none();
  return py::bytes(key);
}

}  // namespace torchops::detail::ops
