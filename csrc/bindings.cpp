// The Python module. Its operator entries are short cuts into the dispatcher, about 2 µs quicker
// than torch.ops. They take only the commonest arguments, and return NotImplemented for the rest,
// which the Python functions then check and send through torch.ops.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ThreadLocalState.h>
#include <torch/csrc/Exceptions.h>

#include <thread>

#include "ops/dispatch.h"
#include "ops/program.h"
#include "ops/python_arguments.h"
#include "ops/trace_keys.h"

namespace torchops::detail::ops {
namespace {

template <class>
using Handle = py::handle;

// Calls the operator with its arguments read as `Args`.
template <auto Kernel, class... Args>
py::object short_cut(Handle<Args>... given) {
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
    return py::cast(std::apply(call, args));
  }
  END_HANDLE_TH_ERRORS_PYBIND
}

// A context that sets all of torch's thread-local state: modes, transforms, autocast and hooks.
class ThreadState {
 public:
  // That of a new thread.
  static ThreadState pristine() {
    static const at::ThreadLocalState& state = *[] {
      at::ThreadLocalState* made = nullptr;
      std::thread([&] { made = new at::ThreadLocalState; }).join();
      return made;
    }();
    return ThreadState(state);
  }
  static ThreadState current() { return ThreadState(at::ThreadLocalState()); }

  void enter() { guard_ = std::make_unique<at::ThreadLocalStateGuard>(state_); }
  void exit(const py::args&) { guard_.reset(); }

 private:
  explicit ThreadState(const at::ThreadLocalState& state) : state_(state) {}

  at::ThreadLocalState state_;
  std::unique_ptr<at::ThreadLocalStateGuard> guard_;
};

py::object jit(const char* function) {
  return py::module_::import("torchops._jit.service").attr(function);
}

Members members_of(py::handle indices) {
  Members members;
  for (const py::handle index : indices) members.set(index.cast<size_t>());
  return members;
}

}  // namespace

void python::describe(Program& program) {
  const py::gil_scoped_acquire gil;
  const py::object facts = jit("describe")(py::bytes(program.text));
  program.inputs = facts["inputs"].cast<std::vector<ScalarType>>();
  program.layouts = facts["layouts"].cast<std::vector<std::vector<int>>>();
  program.positions = facts["positions"].cast<std::vector<int>>();
  program.constants = facts["constants"].cast<std::vector<u64>>();
  program.cost = facts["cost"].cast<int>();
  for (const py::handle output : facts["outputs"]) {
    program.outputs.push_back({output["dtype"].cast<ScalarType>(), output["layout"].cast<int>(),
                               members_of(output["reads"]), members_of(output["gradient_reaches"]),
                               members_of(output["tangent_from"]),
                               members_of(output["positions"])});
  }
}

void python::compile(const Program& program, const Variant& variant, CompiledKernel& kernel) {
  const py::gil_scoped_acquire gil;
  py::object made = jit("kernel")(program.text, variant.device, variant.walk, variant.rank,
                                  variant.lanes, variant.ragged, variant.operands);
  kernel.entry = reinterpret_cast<void*>(made.attr("entry").cast<u64>());
  kernel.owner = std::shared_ptr<void>(made.release().ptr(), [](PyObject* owner) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(owner);
  });
}

std::string python::differentiate(const Program& program, const std::string& request) {
  const py::gil_scoped_acquire gil;
  return jit("differentiate")(program.text, request).cast<std::string>();
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using Number = OptionalOperand;
  using One = Borrowed;
  using Numbers = OperandList;
  using Many = BorrowedList;
  module.def("cast", short_cut<cast, One, ScalarType, Text, Text, Number, Number, OptionalFormat>);
  module.def("cast_out",
             short_cut<cast_out, One, ScalarType, Text, Text, Number, Number, OptionalFormat, One>);
  module.def("cast_many", short_cut<cast_many, Many, ScalarType, Text, Text, Numbers, Number>);
  module.def("cast_many_out",
             short_cut<cast_many_out, Many, ScalarType, Text, Text, Numbers, Number, Many>);
  module.def("convert_halfs", short_cut<convert_halfs, One, ScalarType, Text>);
  module.def("convert_halfs_out", short_cut<convert_halfs_out, One, ScalarType, Text, One>);
  module.def("shuffle_channel", short_cut<shuffle_channel, One, int64_t>);
  module.def("cat_shuffle", short_cut<cat_shuffle, Many, std::optional<int64_t>>);
  module.def("transform", short_cut<transform, Numbers, Text>);
  module.def("transform_out", short_cut<transform_out, Numbers, Text, Many>);

  module.def("reference_cast", torch::wrap_pybind_function_no_gil(reference_cast));
  module.def("reference_convert_halfs",
             torch::wrap_pybind_function_no_gil(reference_convert_halfs));
  module.def("reference_shuffle_channel",
             torch::wrap_pybind_function_no_gil(reference_shuffle_channel));

  bind_guards(module);
  module.def("scales_in_float64", [](ScalarType from, ScalarType to) {
    return carrier(find_dtype(from).value(), find_dtype(to).value(), true) == DType::f64;
  });
  module.def("instruction_set", cpu::instruction_set);
  py::class_<ThreadState>(module, "ThreadState")
      .def_static("pristine", &ThreadState::pristine)
      .def_static("current", &ThreadState::current)
      .def("__enter__", &ThreadState::enter)
      .def("__exit__", &ThreadState::exit);
  module.def("reference_transform", torch::wrap_pybind_function_no_gil(reference_transform));
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_SLOTS") = kMaxSlots;
}

}  // namespace torchops::detail::ops
