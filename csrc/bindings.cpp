// Defines the extension's Python module. The operators themselves are registered with the
// dispatcher in ops/library.cpp.
#include "cast/cast.h"
#include "ops/transform.h"
#include "python/call_key.h"
#include "python/compiler.h"
#include "python/external_memory.h"
#include "python/fast_paths.h"
#include "python/guards.h"
#include "python/lists.h"
#include "python/optimizers.h"
#include "python/products.h"
#include "python/schemes.h"
#include "python/thread_state.h"

namespace torchops::detail::ops {

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  bind_fast_paths(module);
  bind_guards(module);
  bind_lists(module);
  bind_optimizers(module);
  bind_external_memory(module);
  bind_compiler(module);
  bind_thread_state(module);
  bind_products(module);
  module.def("call_key", call_key);

  using torch::wrap_pybind_function_no_gil;
  module.def("reference_cast", wrap_pybind_function_no_gil(reference_cast));
  module.def("reference_convert_halfs", wrap_pybind_function_no_gil(reference_convert_halfs));
  module.def("reference_shuffle_channel", wrap_pybind_function_no_gil(reference_shuffle_channel));
  module.def("reference_transform", wrap_pybind_function_no_gil(reference_transform));
  module.def("scales_in_float64", [](ScalarType from, ScalarType to) {
    return compute_dtype(find_dtype(from).value(), find_dtype(to).value(), true) == DType::f64;
  });
  // Returns the sizes of each of a program's layouts, for these inputs.
  module.def("layout_sizes", [](const Tensors& inputs, const std::string& program) {
    const Transform call(Program::find(program), inputs);
    std::vector<std::vector<int64_t>> sizes;
    for (const Layout* x : call.shapes.layouts)
      sizes.push_back(C10_AS_INTARRAYREF_SLOW(x->sizes).vec());
    return sizes;
  });
  module.def("size_classes", [](const Tensors& inputs, const std::string& program) {
    const Transform call(Program::find(program), inputs);
    const auto classes = call.shapes.size_classes(*call.program);
    return std::vector<int>(classes.begin(), classes.end());
  });
  module.def("instruction_set", [] { return cpu::kIsaNames[cpu::chosen_isa()]; });

#ifdef TORCHOPS_CUDA
  py::class_<cuda::DeviceInfo>(module, "DeviceInfo")
      .def_readwrite("max_cluster_size", &cuda::DeviceInfo::max_cluster_size)
      .def_readwrite("has_large_parameters", &cuda::DeviceInfo::has_large_parameters);
  module.def("device_info", cuda::device_info, py::return_value_policy::reference);
#endif
}

}  // namespace torchops::detail::ops
