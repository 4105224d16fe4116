// The transform operator's calls into torchops/_codegen/service.py, and the types that they pass.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/program.h"

namespace torchops::detail::ops {

inline py::module_ service() { return py::module_::import("torchops._codegen.service"); }

template <class... Args>
py::object ask(const char* function, const Program& program, const Args&... args) {
  return service().attr(function)(py::bytes(program.text), args...);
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

// Python's object, for any thread to drop.
inline std::shared_ptr<void> shared(py::object object) {
  return std::shared_ptr<void>(object.release().ptr(), [](PyObject* owner) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(owner);
  });
}

inline py::object borrowed(const std::shared_ptr<void>& object) {
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object.get()));
}

inline Extent extent_of(py::handle extent) {
  return {extent.attr("constant").cast<i64>(),
          extent.attr("terms").cast<decltype(Extent::terms)>()};
}

void python::describe(Program& program) {
  const py::gil_scoped_acquire gil;
  const py::object outline = ask("outline", program);
  program.inputs = outline.attr("inputs").cast<decltype(program.inputs)>();
  program.constants = outline.attr("constants").cast<decltype(program.constants)>();
  program.has_rows = outline.attr("has_rows").cast<bool>();
  program.has_noise = outline.attr("has_noise").cast<bool>();
  for (size_t i = 0; i < program.inputs.size(); ++i) program.under.emplace_back().set(i);
  const py::tuple quantised = outline.attr("quantised");
  program.refused_gradients = members_of(quantised[0]);
  program.refused_tangents = members_of(quantised[1]);
  for (const py::handle step : outline.attr("layouts")) {
    program.layouts.push_back(
        {py::cast(LayoutStep::Op{}).attr(step.attr("op")).cast<LayoutStep::Op>(),
         step.attr("args").cast<std::vector<int>>(), step.attr("number").cast<i64>()});
    Members under;
    for (const int source : program.layouts.back().args) under |= program.under[source];
    program.under.push_back(under);
  }
  for (const py::handle y : outline.attr("results")) {
    const bool is_fold = program.folds[program.outputs.size()] = y.attr("is_fold").cast<bool>();
    program.outputs.push_back({y.attr("dtype").cast<ScalarType>(), y.attr("layout").cast<int>(),
                               y.attr("loop").cast<int>(), is_fold,
                               y.attr("is_swizzled").cast<bool>(), members_of(y.attr("shaped_by")),
                               members_of(y.attr("gradient_reaches")),
                               members_of(y.attr("tangent_from"))});
  }
}

void python::schedule(const Program& program, const LaunchKey& key, Lengths lengths,
                      Launch& launch) {
  const py::gil_scoped_acquire gil;
  const py::tuple request =
      py::make_tuple(indices_of(key.outputs), indices_of(key.numbers), indices_of(key.summed),
                     indices_of(key.along), key.in_place, key.takes_largest);
  const py::object made = ask("launch", program, request, lengths.vec());
  const Members wide = members_of(made.attr("summed_in_float64"));
  const Members late = members_of(made.attr("read_late"));
  for (const py::handle x : made.attr("operands")) {
    const size_t k = launch.operands.size();
    launch.operands.push_back(
        {x.attr("role").cast<Role>(), x.attr("number").cast<int>(), x.attr("sweep").cast<int>(),
         extent_of(x.attr("start")), extent_of(x.attr("length")), x.attr("fold").cast<Fold>(),
         wide[k] ? 8 : 4, late[k], x.attr("grain").cast<Grain>(), x.attr("swizzles").cast<int>()});
  }
  for (const py::handle x : made.attr("sweeps")) launch.sweeps.push_back(extent_of(x));
  for (const py::handle x : made.attr("extents")) launch.extents.push_back(extent_of(x));
  for (const py::handle x : made.attr("guards")) {
    launch.guards.push_back(
        {extent_of(x.attr("extent")), x.attr("modulus").cast<i64>(),
         x.attr("test").cast<std::string>() == "==", x.attr("outcome").cast<bool>()});
  }
  launch.cost = made.attr("cost").cast<int>();
  launch.walks_rows = made.attr("walks_rows").cast<bool>();
  launch.reductions = made.attr("reductions").cast<int>();
  launch.is_backward = made.attr("is_backward").cast<bool>();
  launch.group = made.attr("group").cast<i64>();
  launch.reduces_groups = made.attr("reduces_groups").cast<bool>();
  launch.needs_stages = made.attr("needs_stages").cast<bool>();
  launch.planned = shared(made);
}

void python::compile(const Launch& launch, const Target& target, CompiledKernel& kernel) {
  const py::gil_scoped_acquire gil;
  const py::object made =
      service().attr("kernel")(borrowed(launch.planned), target.device, target.variant);
  kernel.entry = reinterpret_cast<void*>(made.attr("entry").cast<u64>());
  kernel.owner = shared(made);
}

std::string python::differentiate(const Program& program, const Request& request) {
  const py::gil_scoped_acquire gil;
  const py::tuple given = indices_of(request.given), wanted = indices_of(request.wanted);
  return (request.backward ? ask("backward", program, given, wanted, indices_of(request.broadcast),
                                 request.of_length_one)
                           : ask("forward", program, given, wanted))
      .cast<std::string>();
}

Members python::read_by_backward(const Program& program, const Members& tracked) {
  const py::gil_scoped_acquire gil;
  return members_of(ask("read_by_backward", program, indices_of(tracked)));
}

void python::run_in_stages(const Program& program, Lengths lengths, TensorList inputs,
                           TensorList outs) {
  const py::gil_scoped_acquire gil;
  ask("run_in_stages", program, lengths.vec(), inputs.vec(), outs.vec());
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
      .value("tiled", Walk::tiled)
      .value("boxed", Walk::boxed);
  py::enum_<Access>(module, "Access")
      .value("dense", Access::dense)
      .value("adjacent", Access::adjacent)
      .value("repeated", Access::repeated)
      .value("uniform", Access::uniform)
      .value("scattered", Access::scattered)
      .value("staged", Access::staged)
      .value("aligned", Access::aligned)
      .value("swizzled", Access::swizzled);
  py::enum_<Grain>(module, "Grain")
      .value("element", Grain::element)
      .value("pair", Grain::pair)
      .value("group", Grain::group);
  py::enum_<Fold>(module, "Fold")
      .value("none", Fold::none)
      .value("columns", Fold::columns)
      .value("total", Fold::total);
  py::enum_<LayoutStep::Op> steps(module, "LayoutStep");
#define TORCHOPS_VALUE(name) steps.value(#name, LayoutStep::Op::name);
  TORCHOPS_EACH_LAYOUT_STEP(TORCHOPS_VALUE)
#undef TORCHOPS_VALUE
  py::class_<Variant>(module, "Variant")
      .def_readonly("walk", &Variant::walk)
      .def_readonly("rank", &Variant::rank)
      .def_readonly("lanes", &Variant::lanes)
      .def_readonly("ragged", &Variant::ragged)
      .def("access", [](const Variant& variant, int k) { return variant.accesses.at(k); });
  py::class_<BatchVariant, Variant>(module, "BatchVariant")
      .def_readonly("batch_bytes", &BatchVariant::batch_bytes)
      .def("fetches", [](const BatchVariant& variant, int k) { return variant.fetched.test(k); });
  py::class_<RowVariant> rows(module, "RowVariant");
#define TORCHOPS_FIELD(name) rows.def_readonly(#name, &RowVariant::name);
  TORCHOPS_EACH_ROW_FIELD(TORCHOPS_FIELD)
#undef TORCHOPS_FIELD
  rows.def("access", [](const RowVariant& variant, int k) { return variant.accesses.at(k); })
      .def("is_common", [](const RowVariant& variant, int k) { return variant.common.test(k); });
  py::class_<BlockVariant> blocks(module, "BlockVariant");
#define TORCHOPS_FIELD(name) blocks.def_readonly(#name, &BlockVariant::name);
  TORCHOPS_EACH_BLOCK_FIELD(TORCHOPS_FIELD)
#undef TORCHOPS_FIELD
  py::class_<PlannedLaunch>(module, "PlannedLaunch")
      .def_property_readonly(
          "launch",
          [](const PlannedLaunch& p) { return p.launch ? borrowed(p.launch) : py::none(); })
      .def_readonly("sizes", &PlannedLaunch::sizes)
      .def_readonly("lengths", &PlannedLaunch::lengths)
      .def_readonly("extents", &PlannedLaunch::extents)
      .def_readonly("strides", &PlannedLaunch::strides)
      .def_readonly("on_cpu", &PlannedLaunch::on_cpu)
      .def_readonly("variants", &PlannedLaunch::variants);
  module.def("plan_transform", torch::wrap_pybind_function(plan_transform), py::arg("inputs"),
             py::arg("program"), py::arg("outs"), py::arg("most_cluster") = kMostCluster);
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_SLOTS") = kMaxSlots;
  module.attr("MAX_KEPT") = kMaxKept;
  module.attr("COMBINED_AT_ONCE") = kCombinedAtOnce;
}

}  // namespace torchops::detail::ops
