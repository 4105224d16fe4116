// The launches of a float8 layer, for nn.to_float8 (torchops/_float8). A layer has three times as
// many as one in bfloat16, so in Python the host would bound it. docs/float8.md gives the recipe.
#pragma once

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "../float8/weight_copy.h"
#include "device.h"
#include "products.h"
#include "transform.h"

namespace torchops::detail::ops {

// The weight's gradient sums over the tokens, which are padded to a multiple of this. The product
// needs 16; with 128, each row of a transposed operand starts on a cache line.
constexpr int64_t kTokenMultiple = 128;

// These two mirror the classes in torchops/_float8/encoding.py.
using Precisions = std::array<bool, 2>;
using Encoded = std::tuple<std::vector<int64_t>, Tensor, Tensor, Tensor>;

inline int64_t tokens_of(at::IntArrayRef shape) {
  return c10::multiply_integers(shape.slice(0, shape.size() - 1));
}

// Allocates the results of a program that writes in these precisions. Returns them, and the views
// of them that are the program's outputs.
inline std::pair<std::vector<Encoded>, Tensors> allocate_encoded(
    const Tensors& inputs, Text program, const std::vector<Precisions>& precisions) {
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
  // The output's leading dimensions become the matrix's rows, padded with zeros.
  const auto padded_matrix = [&] {
    const at::IntArrayRef shape = sizes();
    const int64_t tokens = tokens_of(shape), count = round_up(tokens, kTokenMultiple);
    Tensor matrix = allocate({count, shape.back()}, {shape.back(), 1});
    if (count > tokens) matrix.narrow(0, tokens, count - tokens).zero_();
    outs.push_back(matrix.as_strided(shape, c10::contiguous_strides(shape)));
    return matrix;
  };
  for (const auto& [has_plain, has_float8] : precisions) {
    auto& [shape, plain, data, scale] = results.emplace_back();
    shape = sizes().vec();
    if (has_plain) {
      plain = allocate(shape, C10_AS_INTARRAYREF_SLOW(call.shapes.results[outs.size()]->strides));
      outs.push_back(plain);
    }
    if (has_float8) data = padded_matrix(), scale = padded_matrix();
  }
  return {results, outs};
}

// The launch goes through the dispatcher, so that profilers and dispatch modes see it.
inline std::vector<Encoded> encode(const Tensors& inputs, Text program,
                                   const std::vector<Precisions>& precisions) {
  const ProductScope scope;
  auto [results, outs] = allocate_encoded(inputs, program, precisions);
  op<transform_out>().call(inputs, program, outs);
  return std::move(results);
}

// Brings the float8 copy of a dense, aligned weight on a GPU up to date.
inline void refresh_copy(const Tensor& weight, const Tensor& data, const Tensor& scale,
                         const Tensor& checksums) {
  if constexpr (kHasCuda) {
    cuda::refresh({weight.const_data_ptr(), *find_dtype(weight.scalar_type()), weight.size(0),
                   weight.size(1), data.mutable_data_ptr(), scale.mutable_data_ptr<f32>(),
                   static_cast<u64*>(checksums.mutable_data_ptr())},
                  OnDevice(weight.device()).stream);
  }
}

struct Float8Products {
  using Scaled = std::pair<Tensor, Tensor>;  // This is a row-major e4m3 matrix, and its scales.

  ScalarType dtype;
  // These tell whether the device has kernels for a scale of each tensor, and of each row.
  bool has_tensor_kernel, has_row_kernel;
  // These are the programs of that name in torchops/_float8/products.py.
  std::string common_scale, split_scale, transposed_float8;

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
    const Tensor data = transposed(copy->first, common[0]);
    const Tensor scale = common[1].expand({data.size(0), 1}).contiguous();
    return with_tokens(shape, dy, {data, scale}, std::nullopt);
  }

  // This sums over the tokens, so their scales do not factor out. They go into the operands.
  Tensor weight_gradient(const Scaled& dy, const Scaled& x) const {
    const ProductScope scope;
    const Tensors split = op<transform>().call({dy.second, x.second}, split_scale);
    return product({transposed(dy.first, split[0]), split[2]},
                   {transposed(x.first, split[1]), split[3]}, std::nullopt);
  }

 private:
  Tensor transposed(const Tensor& data, const Tensor& row_factors) const {
    return op<transform>().call({data, row_factors}, transposed_float8)[0];
  }

  Tensor with_tokens(std::vector<int64_t> shape, Scaled x, const Scaled& w,
                     const OptionalTensor& bias) const {
    if (const int64_t tokens = tokens_of(shape); tokens % kTokenMultiple != 0)
      x = {x.first.narrow(0, 0, tokens), x.second.narrow(0, 0, tokens)};
    shape.back() = w.first.size(0);
    return product(x, w, bias).view(shape);
  }

  // This is torchops.linear, less its checks where a kernel takes the operands as they are. Sums
  // over features stay in the tensor cores' short accumulators; those over tokens have no bound in
  // length.
  Tensor product(const Scaled& x, const Scaled& w, const OptionalTensor& bias) const {
    const bool by_row = x.second.dim() > 0;
    if (!bias && (by_row ? has_row_kernel : has_tensor_kernel)) {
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
