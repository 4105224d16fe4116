// Gives Python the products of a stage of nn.fuse (torchops/_fuse/steps/stage.py), and those of
// a float8 layer (torchops/_float8).
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../ops/float8.h"

namespace torchops::detail::ops {

inline void bind_products(py::module_& module) {
  using Places = std::vector<std::array<int, 3>>;
  using Sparse = std::vector<OptionalTensor>;
  static constexpr auto dense = [](const Sparse& given) {
    Tensors found;
    for (const OptionalTensor& x : given) found.push_back(x.value_or(Tensor()));
    return found;
  };
  const auto make = [](ScalarType dtype, const Places& linears,
                       const std::vector<std::tuple<int, double, Places>>& groups,
                       std::vector<bool> wants_input) {
    Products made{dtype, {}, {}, std::move(wants_input)};
    for (const auto& [x, weight, bias] : linears) made.linears.push_back({x, weight, bias});
    for (const auto& [x, scale, members] : groups) {
      made.groups.push_back({x, scale, {}});
      for (const auto& [linear, down, up] : members)
        made.groups.back().members.push_back({linear, down, up});
    }
    return made;
  };
  const auto forward = [](const Products& products, const Sparse& xs, const Tensors& parameters,
                          const Sparse& ys) {
    return products.forward(dense(xs), parameters, dense(ys));
  };
  const auto input_gradients = [](const Products& products, const Sparse& held, const Sparse& dys,
                                  const Sparse& dxs) {
    return products.input_gradients(dense(held), dense(dys), dense(dxs));
  };
  const auto matrix_gradients = [](const Products& products, const Sparse& held, const Sparse& xs,
                                   const Sparse& dys, const Sparse& dlows,
                                   const Tensors& parameters, const std::vector<bool>& wanted) {
    return products.matrix_gradients(dense(held), dense(xs), dense(dys), dense(dlows), parameters,
                                     wanted);
  };
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Products>(module, "Products")
      .def(py::init(make))
      .def("forward", forward, py::arg("xs"), py::arg("parameters"), py::arg("ys") = Sparse(),
           unlocked)
      .def("with_history", &Products::with_history, unlocked)
      .def("input_gradients", input_gradients, unlocked)
      .def("matrix_gradients", matrix_gradients, unlocked);

  module.attr("TOKEN_MULTIPLE") = kTokenMultiple;
  module.def("allocate_encoded", allocate_encoded).def("encode", encode, unlocked);
  module.def("refresh_copy", refresh_copy);
  py::class_<Float8Products>(module, "Float8Products")
      .def(py::init<ScalarType, bool, bool, std::string, std::string, std::string>())
      .def_static("by_rows", &Float8Products::by_rows, unlocked)
      .def("forward", &Float8Products::forward, unlocked)
      .def("input_gradient", &Float8Products::input_gradient, unlocked)
      .def("weight_gradient", &Float8Products::weight_gradient, unlocked);
}

}  // namespace torchops::detail::ops
