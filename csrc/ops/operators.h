// Declares the functions that the dispatcher calls for each operator. Each checks its arguments,
// allocates its results and launches. For meta and fake tensors it stops before the launch.
#pragma once

#include "tensors.h"

namespace torchops::detail::ops {

using Text = std::string_view;
using OptionalText = std::optional<Text>;
using OptionalFormat = std::optional<at::MemoryFormat>;

Tensor cast(const Tensor& x, ScalarType dtype, Text overflow, Text rounding,
            const OptionalTensor& scale, const OptionalTensor& seed, OptionalFormat memory_format);
void cast_out(const Tensor& x, ScalarType dtype, Text overflow, Text rounding,
              const OptionalTensor& scale, const OptionalTensor& seed, OptionalFormat memory_format,
              const Tensor& out);

// `scale` holds one scale for all the tensors, or one for each.
Tensors cast_many(TensorList tensors, ScalarType dtype, Text overflow, Text rounding,
                  OptionalList scale, const OptionalTensor& seed);
void cast_many_out(TensorList tensors, ScalarType dtype, Text overflow, Text rounding,
                   OptionalList scale, const OptionalTensor& seed, TensorList out);

Tensor convert_halfs(const Tensor& x, ScalarType dtype, Text overflow);
void convert_halfs_out(const Tensor& x, ScalarType dtype, Text overflow, const Tensor& out);

Tensor shuffle_channel(const Tensor& x, c10::SymInt groups);
Tensors cat_shuffle(TensorList tensors, std::optional<int64_t> chunks);
// Returns the tensors in the dtype that torch.cat would promote them to. If any is converted,
// `held` owns the returned list.
TensorList promoted(TensorList tensors, Tensors& held);
// This is the inverse of cat_shuffle, and so its backward.
Tensors unshuffle_split(TensorList chunks, int64_t parts);

Tensors transform(TensorList inputs, Text program);
void transform_out(TensorList inputs, Text program, TensorList out);

Tensors transform_many(TensorList inputs, Text programs, at::IntArrayRef counts,
                       at::IntArrayRef lengths, at::IntArrayRef places);
void transform_many_out(TensorList inputs, Text programs, at::IntArrayRef counts,
                        at::IntArrayRef lengths, at::IntArrayRef places, TensorList out);

// `block` is a block's rows and columns, where -1 means the whole dimension; an empty list means
// the whole tensor. The results are the data, the scale and, if the format has one, the tensor
// scale.
Tensors quantize(const Tensor& x, Text format, at::OptionalIntArrayRef block,
                 OptionalText scale_rounding, const OptionalTensor& tensor_scale, Text scale_layout,
                 Text rounding, const OptionalTensor& seed);
Tensor dequantize(const Tensor& data, const Tensor& scale, Text format, ScalarType dtype,
                  at::OptionalIntArrayRef block, const OptionalTensor& tensor_scale,
                  Text scale_layout);
void dequantize_out(const Tensor& data, const Tensor& scale, Text format, ScalarType dtype,
                    at::OptionalIntArrayRef block, const OptionalTensor& tensor_scale,
                    Text scale_layout, const Tensor& out);

// These run the plain kernels of torchops.reference. They are not registered with the dispatcher.
Tensor reference_cast(const Tensor& x, ScalarType dtype);
Tensor reference_convert_halfs(const Tensor& x, ScalarType dtype);
Tensor reference_shuffle_channel(const Tensor& x, int64_t groups);
// `entry` is the address of a generated kernel whose parameters are (functor, count, result, first
// input, last input).
Tensor reference_transform(u64 entry, const std::vector<u64>& slots, const Tensors& inputs,
                           ScalarType dtype);

// The operators share these checks with their plain kernels.
void check_half(const char* op, const Tensor& x);
void check_groups(const char* op, const Tensor& x, const c10::SymInt& groups);

}  // namespace torchops::detail::ops
