// The launches of a float8 layer, for nn.to_float8 (torchops/_float8). A layer has three times as
// many as one in bfloat16, so in Python the host would bound it. docs/float8.md gives the recipe.
#pragma once

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/empty_strided.h>

#include "products.h"
#include "transform.h"

namespace torchops::detail::ops {

// The weight's gradient sums over the tokens, which are padded to a multiple of this. The product
// needs 16; with 128, each row of a transposed operand starts on a cache line.
constexpr int64_t kTokenMultiple = 128;

// These two mirror the classes in torchops/_float8/encoding.py.
using Forms = std::array<bool, 3>;
using Encoded = std::tuple<std::vector<int64_t>, Tensor, Tensor, Tensor, Tensor>;

inline int64_t tokens_of(at::IntArrayRef shape) {
  return c10::multiply_integers(shape.slice(0, shape.size() - 1));
}

// Allocates the results of a program that writes these forms. Returns them, and the views of them
// that are the program's outputs.
inline std::pair<std::vector<Encoded>, Tensors> allocate_encoded(const Tensors& inputs,
                                                                 Text program,
                                                                 const std::vector<Forms>& forms) {
  const Transform call(Program::find(program), inputs);
  std::vector<Encoded> results;
  Tensors outs;
  const auto sizes = [&] {
    return C10_AS_INTARRAYREF_SLOW(call.shapes.results.at(outs.size())->sizes);
  };
  const auto allocate = [&](at::IntArrayRef shape, at::IntArrayRef strides) {
    const ScalarType dtype = call.program->outputs[outs.size()].dtype;
    return at::empty_strided(shape, strides, at::TensorOptions(call.device).dtype(dtype));
  };
  // The output's leading dimensions become the matrix's dimension `dim`, padded with zeros.
  const auto padded_matrix = [&](int dim) {
    const at::IntArrayRef shape = sizes();
    const int64_t tokens = tokens_of(shape), width = shape.back();
    const int64_t count = round_up(tokens, kTokenMultiple);
    Tensor matrix =
        dim ? allocate({width, count}, {count, 1}) : allocate({count, width}, {width, 1});
    if (count > tokens) matrix.narrow(dim, tokens, count - tokens).zero_();
    at::DimVector strides(shape.size(), matrix.stride(1 - dim));
    for (int64_t d = shape.size() - 2, stride = matrix.stride(dim); d >= 0; stride *= shape[d--])
      strides[d] = stride;
    outs.push_back(matrix.as_strided(shape, strides));
    return matrix;
  };
  for (const auto& [has_plain, has_rows, has_columns] : forms) {
    auto& [shape, plain, rows, columns, scale] = results.emplace_back();
    shape = sizes().vec();
    if (has_plain) {
      plain = allocate(shape, C10_AS_INTARRAYREF_SLOW(call.shapes.results[outs.size()]->strides));
      outs.push_back(plain);
    }
    if (has_rows) rows = padded_matrix(0);
    if (has_columns) columns = padded_matrix(1);
    if (has_rows || has_columns) scale = padded_matrix(0);
  }
  return {results, outs};
}

inline std::vector<Encoded> encode(const Tensors& inputs, Text program,
                                   const std::vector<Forms>& forms) {
  const ProductScope scope;
  auto [results, outs] = allocate_encoded(inputs, program, forms);
  op<transform_out>().call(inputs, program, outs);
  return std::move(results);
}

struct Float8Products {
  using Scaled = std::pair<Tensor, Tensor>;  // This is a row-major e4m3 matrix, and its scales.

  ScalarType dtype;
  // These tell whether the device has kernels for a scale of each tensor, and of each row.
  bool has_tensor_kernel, has_row_kernel;
  // These are the programs of that name in torchops/_float8/products.py.
  std::string common_scale, common_scale_of_two, transposed_float8;

  // With powers of two for scales, a weight and its transpose round to the same values.
  static Scaled by_rows(const Tensor& weight) {
    const ProductScope scope;
    const Tensors q = op<quantize>().call(weight, "fp8", std::nullopt, "up", std::nullopt, "rows",
                                          "nearest", std::nullopt);
    return {q[0], q[1]};
  }

  // `x` has the padded rows of a tensor of `shape`. `copy` is `by_rows(weight)`, if that is at
  // hand.
  Tensor forward(const std::vector<int64_t>& shape, const Scaled& x, const Tensor& weight,
                 const std::optional<Scaled>& copy, const OptionalTensor& bias) const {
    const ProductScope scope;
    return with_tokens(shape, x, copy ? *copy : by_rows(weight),
                       bias ? bias->to(dtype) : OptionalTensor());
  }

  Tensor input_gradient(const std::vector<int64_t>& shape, const Scaled& dy, const Tensor& weight,
                        const std::optional<Scaled>& copy) const {
    const ProductScope scope;
    if (!copy) return with_tokens(shape, dy, by_rows(weight.t()), std::nullopt);
    const Tensors common = op<transform>().call({copy->second}, common_scale);
    const Tensor data = op<transform>().call({copy->first, common[0]}, transposed_float8)[0];
    const Tensor scale = common[1].expand({data.size(0), 1}).contiguous();
    return with_tokens(shape, dy, {data, scale}, std::nullopt);
  }

  // This sums over the tokens, so their scales do not factor out. All of them go into `dy`.
  Tensor weight_gradient(const Scaled& dy, const Scaled& columns) const {
    const ProductScope scope;
    const Tensors common = op<transform>().call({dy.second, columns.second}, common_scale_of_two);
    const Tensor data = op<transform>().call({dy.first, common[0]}, transposed_float8)[0];
    return product({data, common[1]}, {columns.first, common[2]}, std::nullopt);
  }

 private:
  Tensor with_tokens(std::vector<int64_t> shape, Scaled x, const Scaled& w,
                     const OptionalTensor& bias) const {
    if (const int64_t tokens = tokens_of(shape); tokens % kTokenMultiple != 0)
      x = {x.first.narrow(0, 0, tokens), x.second.narrow(0, 0, tokens)};
    shape.back() = w.first.size(0);
    return product(x, w, bias).view(shape);
  }

  // Is torchops.linear, without its checks where a kernel takes the operands as they are. Sums over
  // features stay in the tensor cores' short accumulators; those over tokens have no bound in
  // length.
  Tensor product(const Scaled& x, const Scaled& w, const OptionalTensor& bias) const {
    const bool by_row = x.second.dim() > 0;
    const bool takes_bias =
        !bias || (dtype != at::kFloat && bias->is_contiguous() &&
                  reinterpret_cast<uintptr_t>(bias->const_data_ptr()) % 16 == 0);
    if (takes_bias && (by_row ? has_row_kernel : has_tensor_kernel)) {
      return at::_scaled_mm(x.first, w.first.t(), x.second, w.second.t(), bias, std::nullopt, dtype,
                            /*use_fast_accum=*/by_row);
    }
    static const auto linear =
        c10::Dispatcher::singleton().findSchemaOrThrow("torchops::linear", "");
    const c10::IValue none, block = by_row ? none : c10::IValue(std::vector<int64_t>());
    std::vector<c10::IValue> stack{bias};
    for (const Scaled& each : {x, w})
      stack.insert(stack.end(), {each.first, each.second, "fp8", block, none, "rows"});
    stack.emplace_back(dtype);
    linear.callBoxed(stack);
    return stack[0].toTensor();
  }
};

}  // namespace torchops::detail::ops
