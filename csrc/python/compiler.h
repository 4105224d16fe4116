// The transform operator's calls into the Python compiler (torchops/_codegen/service.py), and the
// bindings of the types that they pass.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/program.h"

namespace torchops::detail::ops {

inline py::module_ service() { return py::module_::import("torchops._codegen.service"); }

template <class... Args>
py::object call_service(const char* function, const Program& program, const Args&... args) {
  return service().attr(function)(py::bytes(program.text), args...);
}

inline IndexSet index_set_of(py::handle indices) {
  IndexSet members;
  for (const py::handle index : indices) members.set(index.cast<size_t>());
  return members;
}

inline py::tuple indices_of(const IndexSet& members) {
  py::list indices;
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i]) indices.append(i);
  }
  return indices;
}

// Wraps a Python object in a shared_ptr that any thread may release, with or without the GIL.
inline std::shared_ptr<void> share_ownership(py::object object) {
  return std::shared_ptr<void>(object.release().ptr(), [](PyObject* owner) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(owner);
  });
}

inline py::object as_object(const std::shared_ptr<void>& object) {
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object.get()));
}

void python::describe(Program& program) {
  const py::gil_scoped_acquire gil;
  const py::object signature = call_service("signature", program);
  program.inputs = signature.attr("inputs").cast<decltype(program.inputs)>();
  program.constants = signature.attr("constants").cast<decltype(program.constants)>();
  program.is_elementwise = signature.attr("is_elementwise").cast<bool>();
  program.random_layouts = signature.attr("random_layouts").cast<std::vector<int>>();
  program.with_kept_values = signature.attr("with_kept_values").cast<std::string>();
  for (size_t i = 0; i < program.inputs.size(); ++i) program.source_inputs.emplace_back().set(i);
  program.refused_gradients = index_set_of(signature.attr("refused_gradients"));
  program.refused_tangents = index_set_of(signature.attr("refused_tangents"));
  for (const py::handle node : signature.attr("layouts")) {
    program.layouts.push_back(
        {py::cast(LayoutNode::Op{}).attr(node.attr("op")).cast<LayoutNode::Op>(),
         node.attr("args").cast<std::vector<int>>(),
         node.attr("numbers").cast<std::vector<i64>>()});
    IndexSet source_inputs;
    for (const int source : program.layouts.back().args)
      source_inputs |= program.source_inputs[source];
    program.source_inputs.push_back(source_inputs);
  }
  for (const py::handle y : signature.attr("results")) {
    program.outputs.push_back({y.attr("dtype").cast<ScalarType>(), y.attr("layout").cast<int>(),
                               index_set_of(y.attr("broadcast_inputs")),
                               index_set_of(y.attr("gradient_reaches")),
                               index_set_of(y.attr("tangent_from"))});
  }
}

inline void read_launch(py::object made, Launch& launch) {
  for (const py::handle x : made.attr("operands")) {
    const Role role = x.attr("role").cast<Role>();
    const ScalarType dtype = x.attr("dtype").cast<ScalarType>();
    RowSpace::Segment segment{x.attr("loop").cast<int>(), x.attr("cross_row").cast<CrossRow>()};
    if (segment.cross_row != CrossRow::none) {
      const py::tuple reduction = x.attr("reduction");
      segment.dtype = *find_dtype(dtype);
      segment.reduction = {py::cast(Reduction::Op{}).attr(reduction[0]).cast<Reduction::Op>(),
                           *find_dtype(reduction[1].cast<ScalarType>())};
    }
    segment.granularity = x.attr("granularity").cast<Granularity>();
    segment.is_swizzled = x.attr("is_swizzled").cast<bool>();
    segment.gather_alignment = x.attr("gather_alignment").cast<int>();
    const int size = role == Role::position ? 1 : c10::elementSize(dtype);
    launch.operands.push_back({role, x.attr("number").cast<int>(), size, segment});
  }
#define TORCHOPS_READ(field) launch.field = made.attr(#field).cast<decltype(launch.field)>()
  TORCHOPS_READ(cost), TORCHOPS_READ(reductions), TORCHOPS_READ(uses_row_kernel);
  TORCHOPS_READ(plans_as_backward), TORCHOPS_READ(in_place), TORCHOPS_READ(syncs_before_stores);
  TORCHOPS_READ(may_join_rows), TORCHOPS_READ(may_transpose);
  TORCHOPS_READ(quant_group_size), TORCHOPS_READ(quant_group_reductions);
#undef TORCHOPS_READ
  launch.python_launch = share_ownership(std::move(made));
}

void python::schedule(const Program& program, const LaunchKey& key, Launch& launch) {
  const py::gil_scoped_acquire gil;
  read_launch(
      call_service("launch", program, indices_of(key.outputs), indices_of(key.scalar_inputs)),
      launch);
}

void python::schedule(const Program& program, const Extents& facts, Plan& plan) {
  const py::gil_scoped_acquire gil;
  const py::object made = call_service("plan", program, std::vector(facts.begin(), facts.end()));
  plan.facts = facts.size();
  for (const auto& [op, a, b] : made.attr("steps").cast<std::vector<std::tuple<int, i64, i64>>>())
    plan.steps.push_back({Plan::Step::Op(op), a, b});
  for (const auto& [bytes, first, last] :
       made.attr("buffers").cast<std::vector<std::array<int, 3>>>())
    plan.buffers.push_back({bytes, first, last});
  for (const py::handle x : made.attr("kernels")) {
    Plan::Kernel& kernel = plan.kernels.emplace_back();
    read_launch(x.attr("launch"), kernel.launch);
#define TORCHOPS_READ(field) kernel.field = x.attr(#field).cast<decltype(kernel.field)>()
    TORCHOPS_READ(sizes), TORCHOPS_READ(loops), TORCHOPS_READ(arguments);
    TORCHOPS_READ(addresses), TORCHOPS_READ(padded);
#undef TORCHOPS_READ
    using ScatterFields = std::tuple<ScalarType, int, int, int, std::array<int, 4>>;
    for (const auto& [dtype, terms, indices, sums, sizes] :
         x.attr("scatters").cast<std::vector<ScatterFields>>())
      kernel.scatters.push_back({dtype, terms, indices, sums, sizes});
  }
}

void python::compile(const Launch& launch, const KernelKey& target, CompiledKernel& kernel) {
  const py::gil_scoped_acquire gil;
  const py::object made =
      service().attr("kernel")(as_object(launch.python_launch), target.device, target.variant);
  kernel.entry = reinterpret_cast<void*>(made.attr("entry").cast<u64>());
  kernel.owner = share_ownership(made);
}

std::string python::differentiate(const Program& program, const DerivativeRequest& request) {
  const py::gil_scoped_acquire gil;
  const py::tuple given = indices_of(request.given), wanted = indices_of(request.wanted);
  const std::vector<int> classes(request.size_classes.begin(), request.size_classes.end());
  return (request.backward ? call_service("backward", program, given, wanted, classes)
                           : call_service("jvp", program, given, wanted))
      .cast<std::string>();
}

IndexSet python::read_by_backward(const Program& program, const IndexSet& tracked) {
  const py::gil_scoped_acquire gil;
  return index_set_of(call_service("read_by_backward", program, indices_of(tracked)));
}

inline void bind_compiler(py::module_& module) {
  using namespace cuda;
  py::enum_<Role>(module, "Role")
      .value("output", Role::output)
      .value("input", Role::input)
      .value("position", Role::position);
  py::enum_<Strategy>(module, "Strategy")
      .value("flat", Strategy::flat)
      .value("strided", Strategy::strided)
      .value("tiled", Strategy::tiled)
      .value("boxed", Strategy::boxed);
  py::enum_<Access>(module, "Access")
      .value("dense", Access::dense)
      .value("adjacent", Access::adjacent)
      .value("broadcast", Access::broadcast)
      .value("uniform", Access::uniform)
      .value("scattered", Access::scattered)
      .value("staged", Access::staged)
      .value("aligned", Access::aligned)
      .value("swizzled", Access::swizzled);
  py::enum_<Granularity>(module, "Granularity")
      .value("element", Granularity::element)
      .value("pair", Granularity::pair)
      .value("quant_group", Granularity::quant_group);
  py::enum_<CrossRow>(module, "CrossRow")
      .value("none", CrossRow::none)
      .value("per_column", CrossRow::per_column)
      .value("scalar", CrossRow::scalar);
  py::enum_<Reduction::Op>(module, "Reduction")
      .value("sum", Reduction::Op::sum)
      .value("mean", Reduction::Op::mean)
      .value("max", Reduction::Op::max)
      .value("min", Reduction::Op::min);
  py::enum_<LayoutNode::Op> layout_ops(module, "LayoutOp");
#define TORCHOPS_VALUE(name) layout_ops.value(#name, LayoutNode::Op::name);
  TORCHOPS_EACH_LAYOUT_OP(TORCHOPS_VALUE)
#undef TORCHOPS_VALUE
  py::class_<Variant>(module, "Variant")
      .def_readonly("strategy", &Variant::strategy)
      .def_readonly("rank", &Variant::rank)
      .def_readonly("pack_size", &Variant::pack_size)
      .def_readonly("partial_packs", &Variant::partial_packs)
      .def("access", [](const Variant& variant, int k) { return variant.accesses.at(k); });
  py::class_<BatchVariant, Variant>(module, "BatchVariant")
      .def_readonly("batch_bytes", &BatchVariant::batch_bytes)
      .def("is_indirect",
           [](const BatchVariant& variant, int k) { return variant.indirect.test(k); });
  py::class_<RowVariant> rows(module, "RowVariant");
#define TORCHOPS_FIELD(name) rows.def_readonly(#name, &RowVariant::name);
  TORCHOPS_EACH_ROW_FIELD(TORCHOPS_FIELD)
#undef TORCHOPS_FIELD
  rows.def("access", [](const RowVariant& variant, int k) { return variant.accesses.at(k); })
      .def("is_row_invariant",
           [](const RowVariant& variant, int k) { return variant.row_invariant.test(k); });
  py::class_<RowBatchVariant, RowVariant>(module, "RowBatchVariant")
      .def_readonly("batch_bytes", &RowBatchVariant::batch_bytes);
  py::class_<BlockQuantVariant> blocks(module, "BlockQuantVariant");
#define TORCHOPS_FIELD(name) blocks.def_readonly(#name, &BlockQuantVariant::name);
  TORCHOPS_EACH_BLOCK_QUANT_FIELD(TORCHOPS_FIELD)
#undef TORCHOPS_FIELD
  py::class_<PlannedLaunch>(module, "PlannedLaunch")
      .def_property_readonly("launch", [](const PlannedLaunch& p) { return as_object(p.launch); })
      .def_readonly("sizes", &PlannedLaunch::sizes)
      .def_readonly("lengths", &PlannedLaunch::lengths)
      .def_readonly("extents", &PlannedLaunch::extents)
      .def_readonly("strides", &PlannedLaunch::strides)
      .def_readonly("on_cpu", &PlannedLaunch::on_cpu)
      .def_readonly("variants", &PlannedLaunch::variants);
  module.def("plan_transform", torch::wrap_pybind_function(plan_transform), py::arg("inputs"),
             py::arg("program"), py::arg("outs"), py::arg("max_cluster_size") = kMaxClusterSize);
  module.attr("PER_ROW") = kPerRow;
  module.attr("GATHERED") = kGathered;
  module.attr("INDEX_POSITIONS") = kIndexPositions;
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_SLOTS") = kMaxSlots;
  module.attr("MAX_CACHED_VALUES") = kMaxCachedValues;
  module.attr("MAX_REDUCTIONS_AT_ONCE") = kMaxReductionsAtOnce;
}

}  // namespace torchops::detail::ops
