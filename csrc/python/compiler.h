// The transform operator's calls into torchops/_codegen/service.py, and the types that they pass.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/program.h"

namespace torchops::detail::ops {

template <class... Args>
py::object ask(const char* function, const Program& program, const Args&... args) {
  const auto service = py::module_::import("torchops._codegen.service");
  return service.attr(function)(py::bytes(program.text), args...);
}

inline Members members_of(py::handle indices) {
  Members members;
  for (const py::handle index : indices) members.set(index.cast<size_t>());
  return members;
}

inline py::tuple indices_of(const Members& members) {
  py::list indices;
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i]) indices.append(i);
  }
  return indices;
}

void python::describe(Program& program) {
  const py::gil_scoped_acquire gil;
  const py::object outline = ask("outline", program);
  program.inputs = outline.attr("inputs").cast<decltype(program.inputs)>();
  program.layouts = outline.attr("layouts").cast<decltype(program.layouts)>();
  program.constants = outline.attr("constants").cast<decltype(program.constants)>();
  for (const py::handle y : outline.attr("results")) {
    program.outputs.push_back({y.attr("dtype").cast<ScalarType>(), y.attr("layout").cast<int>(),
                               members_of(y.attr("shaped_by")),
                               members_of(y.attr("gradient_reaches")),
                               members_of(y.attr("tangent_from"))});
  }
}

void python::schedule(const Program& program, const LaunchKey& key, Launch& launch) {
  const py::gil_scoped_acquire gil;
  const py::object made = ask("launch", program, indices_of(key.first), indices_of(key.second));
  for (const py::handle x : made.attr("operands"))
    launch.operands.push_back({x.attr("role").cast<Role>(), x.attr("number").cast<int>()});
  launch.cost = made.attr("cost").cast<int>();
}

void python::compile(const Program& program, const LaunchKey& key, const Target& target,
                     CompiledKernel& kernel) {
  const py::gil_scoped_acquire gil;
  py::object made = ask("kernel", program, indices_of(key.first), indices_of(key.second),
                        target.device, target.variant);
  kernel.entry = reinterpret_cast<void*>(made.attr("entry").cast<u64>());
  kernel.owner = std::shared_ptr<void>(made.release().ptr(), [](PyObject* owner) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(owner);
  });
}

std::string python::differentiate(const Program& program, const Request& request) {
  const py::gil_scoped_acquire gil;
  const py::tuple given = indices_of(request.given), wanted = indices_of(request.wanted);
  return (request.backward ? ask("backward", program, given, wanted, indices_of(request.broadcast))
                           : ask("forward", program, given, wanted))
      .cast<std::string>();
}

inline void bind_compiler(py::module_& module) {
  using namespace cuda;
  py::enum_<Role>(module, "Role")
      .value("output", Role::output)
      .value("input", Role::input)
      .value("position", Role::position);
  py::enum_<Walk>(module, "Walk")
      .value("flat", Walk::flat)
      .value("strided", Walk::strided)
      .value("tiled", Walk::tiled);
  py::enum_<Access>(module, "Access")
      .value("dense", Access::dense)
      .value("adjacent", Access::adjacent)
      .value("repeated", Access::repeated)
      .value("uniform", Access::uniform)
      .value("scattered", Access::scattered)
      .value("staged", Access::staged);
  py::class_<Variant>(module, "Variant")
      .def_readonly("walk", &Variant::walk)
      .def_readonly("rank", &Variant::rank)
      .def_readonly("lanes", &Variant::lanes)
      .def_readonly("ragged", &Variant::ragged)
      .def("access", [](const Variant& variant, int k) { return variant.accesses.at(k); });
  using Planned = const PlannedLaunch&;
  py::class_<PlannedLaunch>(module, "PlannedLaunch")
      .def_property_readonly("outputs", [](Planned p) { return indices_of(p.key.first); })
      .def_property_readonly("numbers", [](Planned p) { return indices_of(p.key.second); })
      .def_property_readonly(
          "sizes", [](Planned p) { return std::vector(p.loop->size, p.loop->size + p.loop->rank); })
      .def("strides",
           [](Planned p, int k) {
             return std::vector(p.loop->operand[k].stride,
                                p.loop->operand[k].stride + p.loop->rank);
           })
      .def_readonly("variants", &PlannedLaunch::variants);
  module.def("plan_transform", torch::wrap_pybind_function(plan_transform));
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_SLOTS") = kMaxSlots;
}

}  // namespace torchops::detail::ops
