// Converts Python objects to the operators' C++ arguments, for the fast paths in fast_paths.h.
#pragma once

#include <ATen/ScalarOps.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/operators.h"

namespace torchops::detail::ops {

// A tensor argument that holds no reference, since the Python caller keeps it alive.
struct BorrowedTensor {
  const Tensor* tensor = nullptr;

  operator const Tensor&() const { return *tensor; }
};

class BorrowedList {
 public:
  // Accepts a list or tuple of tensors. With `numbers`, it may also hold Python numbers.
  bool read(py::handle given, bool numbers);

  operator TensorList() const { return tensors_; }
  operator OptionalList() const { return TensorList(tensors_); }

 private:
  py::tuple items_;  // a snapshot, because another thread may change a list
  Tensors made_;
  BorrowedTensors tensors_;
};

// These two types also accept Python numbers in place of tensors.
struct OperandList : BorrowedList {};

struct OptionalOperand : OptionalTensor {};

struct Integers {
  at::DimVector values;

  operator at::IntArrayRef() const { return values; }
};

struct OptionalSizes {
  std::optional<Integers> sizes;

  operator at::OptionalIntArrayRef() const {
    return sizes ? at::OptionalIntArrayRef(at::IntArrayRef(*sizes)) : std::nullopt;
  }
};

// Each `read` fills in its second argument, or returns false to decline the fast path.

inline bool read(py::handle given, BorrowedTensor& x) {
  if (THPVariable_CheckExact(given.ptr())) x.tensor = &THPVariable_Unpack(given.ptr());
  return x.tensor != nullptr;
}

inline bool read(py::handle given, ScalarType& dtype) {
  if (!THPDtype_Check(given.ptr())) return false;
  dtype = reinterpret_cast<THPDtype*>(given.ptr())->scalar_type;
  return true;
}

inline bool read(py::handle given, at::MemoryFormat& format) {
  if (!THPMemoryFormat_Check(given.ptr())) return false;
  format = reinterpret_cast<THPMemoryFormat*>(given.ptr())->memory_format;
  return true;
}

inline bool read(py::handle given, Text& text) {
  Py_ssize_t size = 0;
  const char* data =
      PyUnicode_Check(given.ptr()) ? PyUnicode_AsUTF8AndSize(given.ptr(), &size) : nullptr;
  if (!data) PyErr_Clear();
  else text = Text(data, size);
  return data != nullptr;
}

inline bool read(py::handle given, int64_t& value) {
  int overflow = !PyLong_CheckExact(given.ptr());
  if (!overflow) value = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
  return !overflow;
}

template <class T>
bool read(py::handle given, std::optional<T>& value) {
  return given.is_none() || read(given, value.emplace());
}

inline bool read(py::handle given, Integers& listed) {
  if (!PyTuple_CheckExact(given.ptr())) return false;
  for (const py::handle each : py::reinterpret_borrow<py::tuple>(given)) {
    if (!read(each, listed.values.emplace_back())) return false;
  }
  return true;
}

inline bool read(py::handle given, OptionalSizes& listed) { return read(given, listed.sizes); }

// Wraps a Python float, int or bool in a 0-d CPU tensor, or returns false.
inline bool wrap_number(py::handle given, Tensor& x) {
  const auto wrap = [&](at::Scalar value) {
    x = at::detail::scalar_tensor_static(value, value.type(), at::kCPU);
    return true;
  };
  // This bypasses the dispatcher, but a TorchDispatchMode must see every tensor being made.
  if (c10::impl::dispatch_mode_enabled()) return false;
  if (PyFloat_CheckExact(given.ptr())) return wrap(PyFloat_AS_DOUBLE(given.ptr()));
  if (PyBool_Check(given.ptr())) return wrap(given.ptr() == Py_True);
  int64_t integer = 0;
  return read(given, integer) && wrap(integer);
}

inline bool BorrowedList::read(py::handle given, bool numbers) {
  if (!PyList_CheckExact(given.ptr()) && !PyTuple_CheckExact(given.ptr())) return false;
  items_ = py::reinterpret_borrow<py::object>(given);
  tensors_.reserve(items_.size());
  for (const py::handle item : items_) {
    BorrowedTensor x;
    if (!ops::read(item, x)) {
      if (!numbers || !wrap_number(item, made_.emplace_back())) return false;
      x.tensor = &made_.back();
    }
    tensors_.push_back(x);
  }
  return true;
}

inline bool read(py::handle given, BorrowedList& xs) { return xs.read(given, false); }

inline bool read(py::handle given, OperandList& xs) { return xs.read(given, true); }

inline bool read(py::handle given, OptionalOperand& operand) {
  if (BorrowedTensor x; read(given, x)) return operand.emplace(*x.tensor), true;
  return given.is_none() || (!PyBool_Check(given.ptr()) && wrap_number(given, operand.emplace()));
}

}  // namespace torchops::detail::ops
