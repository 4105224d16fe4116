// The operators quantize and dequantize: argument checks, allocation, and the choice among a
// scheme's programs.
#include <ATen/ops/empty_strided.h>

#include "blocked.h"
#include "scale_layouts.h"

namespace torchops::detail::ops {
namespace {

// The row kernel quantises in one launch, and is used up to these sizes of a quantisation group, of
// a row with one scale, and of a tensor with one scale. Beyond them it would keep few threads busy,
// except that longer rows are fine if there are at least kManyRows of them.
constexpr i64 kMaxQuantGroupSize = 4096, kMaxRowLength = 1 << 18, kMaxTensorElements = 1 << 16;
constexpr i64 kManyRows = 64;

struct Layouts {
  Layout data, scale;

  // Computes the layouts for an unquantised tensor of this shape. Errors blame the argument `name`.
  Layouts(const Argument& name, const Scheme& scheme, at::SymIntArrayRef shape) {
    const size_t rank = shape.size();
    const bool needs_matrix = scheme.by_columns || (!scheme.block.empty() && scheme.block[0] != 1);
    TORCH_CHECK_VALUE(rank >= 2 || !needs_matrix, name, " must have at least 2 dimensions for ",
                      scheme.by_columns ? "scale_layout='columns'" : "a block of several rows",
                      ", got shape ", describe(shape));
    TORCH_CHECK_VALUE(rank == 2 || !scheme.is_swizzled, name,
                      " must have 2 dimensions for scale_layout='swizzled', got shape ",
                      describe(shape));
    at::SymDimVector sizes(shape);
    if (scheme.pairs) {
      TORCH_CHECK_VALUE(rank > 0 && expect_equal(shape.back() % 2, 0), name,
                        " must have a last dimension of even size for a 4-bit format, got shape ",
                        describe(shape));
      sizes.back() /= 2;
    }
    data = dense_layout(sizes);
    sizes.resize(scheme.block.empty() ? 0 : rank);
    for (size_t d = 0; d < sizes.size(); ++d) {
      const i64 block = scheme.block_at(rank - 1 - d);
      sizes[d] = block < 0 ? 1 : sym_ceil_div(shape[d], block);
    }
    scale = scheme.is_swizzled ? swizzled_layout(sizes) : dense_layout(sizes, scheme.by_columns);
  }
};

Tensor allocate_like(const Tensor& like, const Layout& layout, ScalarType dtype) {
  if (!has_data(like))
    return at::empty_strided_symint(layout.sizes, layout.strides, like.options().dtype(dtype));
  return allocate(C10_AS_INTARRAYREF_SLOW(layout.sizes), C10_AS_INTARRAYREF_SLOW(layout.strides),
                  dtype, like.device());
}

void check_tensor_scale(const char* op, const Tensor& scale, at::Device device) {
  const Argument name{op, "tensor_scale"};
  check_tensor(name, scale);
  const ScalarType dtype = scale.scalar_type();
  TORCH_CHECK_TYPE(c10::isFloatingType(dtype) && scale.element_size() > 1, name,
                   " must be float16, bfloat16, float32 or float64, got ", describe(dtype));
  TORCH_CHECK_VALUE(expect_equal(scale.sym_numel(), 1), name, " must have one element, got shape ",
                    describe(scale.sym_sizes()));
  if (!is_number(scale)) check_device(name, scale, device);
}

// Converts a tensor of one element to the 0-d tensor of `dtype` that a program expects.
Tensor as_scalar(const Tensor& x, ScalarType dtype) {
  const Tensor converted = (x.scalar_type() == dtype ? x : x.to(dtype)).resolve_neg();
  return x.dim() == 0 ? converted : converted.squeeze();
}

// Writes each block's largest magnitude to `scale`, and then turns those into scales in place.
void find_scales(const Scheme& scheme, const Tensor& x, const Tensor& scale) {
  BlockedTensor(scheme, x).find_abs_max(scale);
  transform_out(scale, scheme.programs.scale, scale);
}

// Returns whether the row kernel should quantise `x`. It must for a format that has no general
// path.
bool suits_rows(const Scheme& scheme, const Tensor& x) {
  if (scheme.block_at(1) != 1) return false;
  if (scheme.programs.given_scale.empty() || x.numel() <= 1) return true;
  const i64 length = x.size(-1), block = scheme.block_at(0);
  // The row kernel's loads from strided rows would not coalesce.
  if (x.is_cuda() && x.stride(-1) > 1 && length > 1) return false;
  if (0 < block && block < length) return block <= kMaxQuantGroupSize;
  return length <= kMaxRowLength || x.numel() / length >= kManyRows;
}

// Quantises with the row kernel or the block-quantisation kernel, or else in three steps: largest
// magnitudes, scales and data. `inputs` holds x, then the tensor scale and the seed, if any.
void encode(const Scheme& scheme, Tensors inputs, const Tensor& data, const Tensor& scale) {
  const Tensor x = inputs[0];
  const auto& programs = scheme.programs;
  if (scheme.block.empty()) {
    if (x.numel() <= kMaxTensorElements && x.is_contiguous()) {
      inputs[0] = x.view(-1);
      return transform_out(inputs, programs.along_rows, {data.view(-1), scale.view(1)});
    }
  } else {
    const bool is_along_memory = scheme.block_at(1) == 1 && (x.dim() < 2 || x.stride(-1) == 1);
    if (x.is_cuda() && x.numel() != 0 && !is_along_memory &&
        BlockedTensor(scheme, x).try_block_quant(inputs, data, scale)) {
      return;
    }
    if (suits_rows(scheme, x)) return transform_out(inputs, programs.along_rows, {data, scale});
  }
  find_scales(scheme, x, scale);
  inputs.insert(inputs.begin() + 1, scale);
  BlockedTensor(scheme, x).map(programs.given_scale, inputs, data);
}

// One call of dequantize, whose constructor checks the arguments.
class Decoding {
 public:
  Decoding(const Tensor& data, const Tensor& scale, Text format, ScalarType dtype,
           at::OptionalIntArrayRef block, const OptionalTensor& tensor_scale, Text scale_layout)
      : inputs_{data, scale}, dtype_(dtype) {
    constexpr Argument data_name{kOp, "q.data"}, scale_name{kOp, "q.scale"};
    check_tensor(data_name, data);
    check_tensor(scale_name, scale);
    const bool has_tensor_scale = !as_list(tensor_scale).empty();
    scheme_ = Scheme::find({format,
                            block,
                            {},
                            scale_layout,
                            "nearest",
                            has_tensor_scale,
                            {dtype, data.scalar_type(), scale.scalar_type()}});
    shape_ = data.sym_sizes();
    if (scheme_->pairs && !shape_.empty()) shape_.back() *= 2;
    const Layouts layouts(data_name, *scheme_, shape_);
    const at::SymIntArrayRef wanted = layouts.scale.sizes, given = scale.sym_sizes();
    TORCH_CHECK_VALUE(
        std::equal(wanted.begin(), wanted.end(), given.begin(), given.end(), expect_equal),
        scale_name, " must have shape ", describe(wanted), " for data of shape ",
        describe(data.sym_sizes()), " with this block and scale_layout, got ", describe(given));
    if (!is_number(scale)) check_device(scale_name, scale, data.device());
    if (has_tensor_scale) {
      check_tensor_scale(kOp, *tensor_scale, data.device());
      inputs_.push_back(*tensor_scale);
    }
  }

  Tensor allocate() const { return allocate_like(inputs_[0], dense_layout(shape_), dtype_); }

  void check_out(const Tensor& out) const {
    check_like({kOp, "out"}, out, shape_, dtype_, inputs_[0].device());
    check_overlap({{{kOp, "out"}, out},
                   {{kOp, "q.data"}, inputs_[0]},
                   {{kOp, "q.scale"}, inputs_[1]},
                   {{kOp, "q.tensor_scale"}, TensorList(inputs_).slice(2)}});
  }

  void run(const Tensor& out) {
    if (!has_data(out) || !std::all_of(inputs_.begin(), inputs_.end(), has_data)) return;
    if (inputs_.size() > 2) inputs_[2] = as_scalar(inputs_[2], at::kFloat);
    const auto& programs = scheme_->programs;
    if (programs.given_scale.empty()) return transform_out(inputs_, programs.along_rows, out);
    Tensors held;
    BlockedTensor(*scheme_, out).map(programs.given_scale, resolve_lazy_views(inputs_, held), out);
    finish_writing(out);
  }

 private:
  static constexpr const char* kOp = "dequantize";

  Tensors inputs_;
  ScalarType dtype_;
  std::shared_ptr<const Scheme> scheme_;
  at::SymDimVector shape_;
};

}  // namespace

Tensors quantize(const Tensor& x, Text format, at::OptionalIntArrayRef block,
                 OptionalText scale_rounding, const OptionalTensor& tensor_scale, Text scale_layout,
                 Text rounding, const OptionalTensor& seed) {
  constexpr const char* op = "quantize";
  check_tensor({op, "x"}, x);
  const bool is_given = !as_list(tensor_scale).empty();
  const auto scheme = Scheme::find(
      {format, block, scale_rounding, scale_layout, rounding, is_given, x.scalar_type()});
  if (is_given) check_tensor_scale(op, *tensor_scale, x.device());
  if (scheme->is_stochastic) {
    check_seed(op, seed);
    if (!is_number(*seed)) check_device({op, "seed"}, *seed, x.device());
  }
  const Layouts layouts({op, "x"}, *scheme, x.sym_sizes());
  Tensors outs{allocate_like(x, layouts.data, scheme->data),
               allocate_like(x, layouts.scale, scheme->scale)};
  if (scheme->has_tensor_scale) outs.push_back(allocate_like(x, {}, at::kFloat));
  if (scheme->has_zero_point) outs.push_back(allocate_like(x, layouts.scale, at::kByte));
  if (!has_data(x)) return outs;

  Tensors inputs{x.is_neg() ? x.resolve_neg() : x};
  if (scheme->has_tensor_scale) {
    if (is_given) outs[2].fill_(as_scalar(*tensor_scale, at::kFloat));
    else find_scales(*scheme, inputs[0], outs[2]);
    inputs.push_back(outs[2]);
  }
  if (scheme->is_stochastic) inputs.push_back(as_scalar(*seed, at::kLong));
  if (scheme->has_zero_point) {
    // The block-quantisation kernel finds one statistic, and a zero point needs two.
    if (x.is_cuda() && x.dim() > 0 && x.stride(-1) > 1) inputs[0] = inputs[0].contiguous();
    transform_out(inputs, scheme->programs.along_rows, outs);
  } else {
    encode(*scheme, std::move(inputs), outs[0], outs[1]);
  }
  return outs;
}

Tensor dequantize(const Tensor& data, const Tensor& scale, Text format, ScalarType dtype,
                  at::OptionalIntArrayRef block, const OptionalTensor& tensor_scale,
                  Text scale_layout) {
  Decoding call(data, scale, format, dtype, block, tensor_scale, scale_layout);
  Tensor out = call.allocate();
  call.run(out);
  return out;
}

void dequantize_out(const Tensor& data, const Tensor& scale, Text format, ScalarType dtype,
                    at::OptionalIntArrayRef block, const OptionalTensor& tensor_scale,
                    Text scale_layout, const Tensor& out) {
  Decoding call(data, scale, format, dtype, block, tensor_scale, scale_layout);
  call.check_out(out);
  call.run(out);
}

}  // namespace torchops::detail::ops
