// The operators' schemas, and typed handles to call them through the dispatcher.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "operators.h"

namespace torchops::detail::ops {

template <auto Kernel>
inline constexpr const char* kSchema = nullptr;

#define TORCHOPS_CAST_OPTIONS \
  "ScalarType dtype, *, str overflow=\"default\", str rounding=\"nearest\", "
#define TORCHOPS_CAST                \
  "Tensor x, " TORCHOPS_CAST_OPTIONS \
  "Tensor? scale=None, Tensor? seed=None, MemoryFormat? memory_format=None"
#define TORCHOPS_CAST_MANY \
  "Tensor[] tensors, " TORCHOPS_CAST_OPTIONS "Tensor[]? scale=None, Tensor? seed=None"
#define TORCHOPS_HALFS "Tensor x, ScalarType dtype, *, str overflow=\"default\""
#define TORCHOPS_LISTS "Tensor[] inputs, str programs, int[] counts, int[] lengths, int[] places"
#define TORCHOPS_DEQUANTIZE                                                         \
  "Tensor data, Tensor scale, str format, ScalarType dtype, *, int[]? block=None, " \
  "Tensor? tensor_scale=None, str scale_layout=\"rows\""
#define TORCHOPS_SCHEMA(kernel, text) \
  template <>                         \
  inline constexpr const char* kSchema<kernel> = text;

// The out= overloads return nothing, as torch.compile requires of an operator that mutates.
TORCHOPS_SCHEMA(cast, "cast(" TORCHOPS_CAST ") -> Tensor")
TORCHOPS_SCHEMA(cast_out, "cast.out(" TORCHOPS_CAST ", Tensor(a!) out) -> ()")
TORCHOPS_SCHEMA(cast_many, "cast_many(" TORCHOPS_CAST_MANY ") -> Tensor[]")
TORCHOPS_SCHEMA(cast_many_out, "cast_many.out(" TORCHOPS_CAST_MANY ", Tensor(a!)[] out) -> ()")
TORCHOPS_SCHEMA(convert_halfs, "convert_halfs(" TORCHOPS_HALFS ") -> Tensor")
TORCHOPS_SCHEMA(convert_halfs_out, "convert_halfs.out(" TORCHOPS_HALFS ", Tensor(a!) out) -> ()")
TORCHOPS_SCHEMA(shuffle_channel, "shuffle_channel(Tensor x, SymInt groups) -> Tensor")
TORCHOPS_SCHEMA(cat_shuffle, "cat_shuffle(Tensor[] tensors, *, int? chunks=None) -> Tensor[]")
TORCHOPS_SCHEMA(unshuffle_split, "_unshuffle_split(Tensor[] chunks, int parts) -> Tensor[]")
TORCHOPS_SCHEMA(transform, "transform(Tensor[] inputs, str program) -> Tensor[]")
TORCHOPS_SCHEMA(transform_out,
                "transform.out(Tensor[] inputs, str program, *, Tensor(a!)[] out) -> ()")
TORCHOPS_SCHEMA(transform_many, "transform_many(" TORCHOPS_LISTS ") -> Tensor[]")
TORCHOPS_SCHEMA(transform_many_out,
                "transform_many.out(" TORCHOPS_LISTS ", *, Tensor(a!)[] out) -> ()")
TORCHOPS_SCHEMA(quantize,
                "quantize(Tensor x, str format, *, int[]? block=None, str? scale_rounding=None, "
                "Tensor? tensor_scale=None, str scale_layout=\"rows\", str rounding=\"nearest\", "
                "Tensor? seed=None) -> Tensor[]")
TORCHOPS_SCHEMA(dequantize, "dequantize(" TORCHOPS_DEQUANTIZE ") -> Tensor")
TORCHOPS_SCHEMA(dequantize_out, "dequantize.out(" TORCHOPS_DEQUANTIZE ", Tensor(a!) out) -> ()")

// Returns the operator's name with its overload, such as "cast" or "cast.out".
template <auto Kernel>
std::string name_of() {
  const std::string schema = kSchema<Kernel>;
  return schema.substr(0, schema.find('('));
}

// Returns the dispatcher's handle for the operator that `Kernel` implements.
template <auto Kernel>
const auto& op() {
  static const auto handle = [] {
    const std::string name = name_of<Kernel>();
    const size_t dot = name.find('.');
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow(("torchops::" + name.substr(0, dot)).c_str(),
                           dot == name.npos ? "" : "out")
        .template typed<std::remove_pointer_t<decltype(Kernel)>>();
  }();
  return handle;
}

}  // namespace torchops::detail::ops
