// Fast paths from Python into the dispatcher, about 2 µs quicker than torch.ops. They accept only
// the commonest arguments, and return NotImplemented for the rest, which the Python functions then
// check and send through torch.ops.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>

#include "../ops/dispatch.h"
#include "arguments.h"

namespace torchops::detail::ops {

template <class>
using Handle = py::handle;

// py::cast would take a second reference to the tensor, and dropping that calls into the
// interpreter.
inline py::object move_to_python(Tensor&& x) {
  PyObject* wrapped = THPVariable_Wrap(std::move(x));
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
}

inline py::object move_to_python(Tensors&& tensors) {
  py::list list(tensors.size());
  for (size_t at = 0; at < tensors.size(); ++at)
    PyList_SET_ITEM(list.ptr(), at, move_to_python(std::move(tensors[at])).release().ptr());
  return std::move(list);
}

// Converts the arguments to `Args`, and calls the operator without the GIL.
template <auto Kernel, class... Args>
py::object fast_path(Handle<Args>... given) {
  HANDLE_TH_ERRORS
  std::tuple<Args...> args;
  const bool taken = !at::impl::torch_function_mode_enabled() &&
                     std::apply([&](Args&... each) { return (read(given, each) && ...); }, args);
  if (!taken) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  const auto call = [](const Args&... each) {
    const py::gil_scoped_release unlocked;
    return op<Kernel>().call(each...);
  };
  if constexpr (std::is_void_v<decltype(std::apply(call, args))>) {
    std::apply(call, args);
    return py::none();
  } else {
    return move_to_python(std::apply(call, args));
  }
  END_HANDLE_TH_ERRORS_PYBIND
}

inline void bind_fast_paths(py::module_& module) {
  using Number = OptionalOperand;
  using One = BorrowedTensor;
  using Numbers = OperandList;
  using Many = BorrowedList;
  module.def("cast", fast_path<cast, One, ScalarType, Text, Text, Number, Number, OptionalFormat>);
  module.def("cast_out",
             fast_path<cast_out, One, ScalarType, Text, Text, Number, Number, OptionalFormat, One>);
  module.def("cast_many", fast_path<cast_many, Many, ScalarType, Text, Text, Numbers, Number>);
  module.def("cast_many_out",
             fast_path<cast_many_out, Many, ScalarType, Text, Text, Numbers, Number, Many>);
  module.def("convert_halfs", fast_path<convert_halfs, One, ScalarType, Text>);
  module.def("convert_halfs_out", fast_path<convert_halfs_out, One, ScalarType, Text, One>);
  module.def("shuffle_channel", fast_path<shuffle_channel, One, int64_t>);
  module.def("cat_shuffle", fast_path<cat_shuffle, Many, std::optional<int64_t>>);
  module.def("transform", fast_path<transform, Numbers, Text>);
  module.def("transform_out", fast_path<transform_out, Numbers, Text, Many>);
  module.def("transform_many",
             fast_path<transform_many, Numbers, Text, Integers, Integers, Integers>);
  module.def("transform_many_out",
             fast_path<transform_many_out, Numbers, Text, Integers, Integers, Integers, Many>);
  module.def(
      "quantize",
      fast_path<quantize, One, Text, OptionalSizes, OptionalText, Number, Text, Text, Number>);
  module.def("dequantize",
             fast_path<dequantize, One, One, Text, ScalarType, OptionalSizes, Number, Text>);
  module.def(
      "dequantize_out",
      fast_path<dequantize_out, One, One, Text, ScalarType, OptionalSizes, Number, Text, One>);
}

}  // namespace torchops::detail::ops
