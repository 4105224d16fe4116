// The operators cast, cast_many and convert_halfs: argument checks, allocation and launch.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <c10/util/strides.h>

#include <charconv>

#include "../numeric/stochastic.h"
#include "checks.h"
#include "device.h"
#include "operators.h"
#include "tensor_space.h"

namespace torchops::detail::ops {
namespace {

// Formats the value of a 0-d CPU tensor in the fewest digits that identify it.
std::string format_number(const Tensor& number) {
  char text[32];
  const Format f = format(*find_dtype(number.scalar_type()));
  const auto write = [&](auto value) {
    return std::string(text, std::to_chars(text, text + 32, value).ptr);
  };
  if (f.is_float())
    return f.size == 8 ? write(read_number<f64>(number)) : write(read_number<f32>(number));
  return f.kind == Kind::signed_integer ? write(read_number<i64>(number))
                                        : write(read_number<u64>(number));
}

// Allocates a result in `memory_format`, or by default with the strides that Tensor.to would give.
Tensor result_for(const Tensor& x, ScalarType dtype, OptionalFormat memory_format = {}) {
  const auto options = x.options().dtype(dtype);
  if (memory_format && *memory_format != at::MemoryFormat::Preserve) {
    return at::empty_symint(x.sym_sizes(), options, memory_format);
  }
  if (has_data(x) && x.is_non_overlapping_and_dense())
    return allocate(x.sizes(), x.strides(), dtype, x.device());
  return at::empty_like(x, options);
}

// One call of a cast operator, whose constructor checks the arguments. A single cast is treated as
// a list of one tensor.
class Casts {
 public:
  Casts(const char* op, bool many, TensorList sources, ScalarType dtype, Text overflow,
        Text rounding, TensorList scales, const OptionalTensor& seed)
      : op_(op), many_(many), sources_(sources), scales_(scales), dtype_(dtype) {
    to_ = check_dtype({op, "dtype"}, dtype);
    TORCH_CHECK_VALUE(overflow == "default" || overflow == "saturate" || overflow == "raise",
                      (Argument{op, "overflow"}),
                      " must be 'default', 'saturate' or 'raise', got '", overflow, "'");
    TORCH_CHECK_VALUE(rounding == "nearest" || rounding == "stochastic", (Argument{op, "rounding"}),
                      " must be 'nearest' or 'stochastic', got '", rounding, "'");
    saturate_ = overflow == "saturate", raise_ = overflow == "raise",
    stochastic_ = rounding == "stochastic";
    TORCH_CHECK_VALUE(scales.size() <= 1 || scales.size() == sources.size(),
                      (Argument{op, "scale"}), " must hold one scale, or one for each of the ",
                      sources.size(), " tensors, got ", scales.size());
    TORCH_CHECK_TYPE(scales.empty() || to_ != DType::b8, (Argument{op, "dtype"}),
                     " must be an integer or float dtype when scale is given, got torch.bool");
    if (stochastic_) check_seed(seed);
    for (size_t i = 0; i < sources.size(); ++i) {
      check_tensor(source_name(i), sources[i]);
      check_dtype(source_name(i), sources[i].scalar_type());
      check_device(source_name(i), sources[i], sources[0].device());
      if (!scales.empty()) check_scale(i);
    }
    if (stochastic_ && !sources.empty() && !is_number(seed_))
      check_device({op, "seed"}, seed_, sources[0].device());
  }

  void check_format(OptionalFormat memory_format) const {
    const i64 rank = memory_format == at::MemoryFormat::ChannelsLast     ? 4
                     : memory_format == at::MemoryFormat::ChannelsLast3d ? 5
                                                                         : sources_[0].dim();
    TORCH_CHECK_VALUE(sources_[0].dim() == rank, (Argument{op_, "memory_format"}),
                      " is torch.channels_last", rank == 5 ? "_3d" : "", ", which needs ", rank,
                      " dimensions, got shape ", describe(sources_[0].sym_sizes()));
  }

  void check_outs(TensorList outs) const {
    TORCH_CHECK_VALUE(outs.size() == sources_.size(), (Argument{op_, "out"}), " must hold ",
                      sources_.size(), " tensors, got ", outs.size());
    for (size_t i = 0; i < outs.size(); ++i)
      check_like(name("out", i), outs[i], sources_[i].sym_sizes(), dtype_, sources_[i].device());
    const bool each_scaled = scales_.size() == outs.size();
    check_overlap({{name("out", 0), outs},
                   {source_name(0), sources_, Reuse::in_pairs},
                   {scale_name(0), scales_, each_scaled ? Reuse::in_pairs : Reuse::never},
                   {{op_, "seed"}, TensorList(&seed_, stochastic_)}});
  }

  void run(TensorList outs) {
    if (sources_.empty() || !has_data(sources_[0])) return;
    const OnDevice device(sources_[0].device());
    sources_ = resolve_lazy_views(sources_, held_sources_);
    scales_ = resolve_lazy_views(scales_, held_scales_);
    if (stochastic_) seed_ = seed_.element_size() == 8 ? seed_.resolve_neg() : seed_.to(at::kLong);
    if (raise_) refuse_overflow(device);
    if (!run_batched(device, outs)) {
      each_space(outs,
                 [&](const CastRule& rule, const IterSpace& space) { device.cast(rule, space); });
    }
    for (const Tensor& out : outs) finish_writing(out);
  }

 private:
  Argument name(const char* name, size_t i) const { return {op_, name, many_ ? i64(i) : -1}; }
  Argument source_name(size_t i) const { return name(many_ ? "tensors" : "x", i); }
  Argument scale_name(size_t i) const { return {op_, "scale", scales_.size() > 1 ? i64(i) : -1}; }
  const Tensor& scale_of(size_t i) const { return scales_[index_for(scales_, i)]; }

  void check_seed(const OptionalTensor& seed) {
    TORCH_CHECK_TYPE(format(to_).is_float(), (Argument{op_, "dtype"}),
                     " must be a float dtype for rounding='stochastic', got ", describe(dtype_));
    ops::check_seed(op_, seed);
    seed_ = *seed;
  }

  void check_scale(size_t i) const {
    const Tensor &scale = scale_of(i), &x = sources_[i];
    check_tensor(scale_name(i), scale);
    check_dtype(scale_name(i), scale.scalar_type());
    if (is_number(scale)) return;
    check_device(scale_name(i), scale, x.device());
    TORCH_CHECK_VALUE(at::is_expandable_to(scale.sym_sizes(), x.sym_sizes()), scale_name(i),
                      " must broadcast to the shape of ", source_name(i).label(), ", ",
                      describe(x.sym_sizes()), ", got ", describe(scale.sym_sizes()));
  }

  // Adds source i and its scale to the iteration space, and returns the rule for casting it.
  // Options that cannot change the result are dropped, so that more casts can use the kernels that
  // are compiled for one dtype pair.
  CastRule add_source(TensorSpace& space, size_t i) const {
    CastRule rule{*find_dtype(sources_[i].scalar_type()), to_};
    space.add_tensor(Role::input, sources_[i]);
    if (scales_.empty()) {
      space.add_immediate();
    } else if (const Tensor& scale = scale_of(i); is_number(scale)) {
      rule.scaling = Scaling::number;
      space.add_immediate(rule.compute_type() == DType::f32
                              ? bit_cast<u32>(read_number<f32>(scale))
                              : bit_cast<u64>(read_number<f64>(scale)));
    } else {
      rule.scaling = Scaling::tensor, rule.scale_type = *find_dtype(scale.scalar_type());
      space.add_tensor(Role::input, scale);
    }
    if (!saturate_ && !stochastic_) return rule;
    const Format from = format(rule.from), to = format(to_);
    const bool scaled = !scales_.empty(), exact = !scaled && holds(to_, rule.from);
    const bool can_overflow =
        to.is_float()
            ? to.has_inf() && (scaled || from.is_float() || to_ == DType::f16 || to.size == 1)
            : to.is_integer() && from.is_integer() && !scaled && !exact;
    rule.saturate = saturate_ && can_overflow;
    rule.stochastic = stochastic_ && !exact;
    if (rule.stochastic) {
      const auto* seed = static_cast<const u64*>(seed_.const_data_ptr());
      if (seed_.is_cpu()) rule.seed = *seed;
      else rule.seed_address = seed;
    }
    return rule;
  }

  // Calls `run` with the rule and the iteration space of each tensor that is not empty.
  template <class Visit>
  void each_space(TensorList outs, Visit&& run) const {
    for (size_t i = 0; i < outs.size(); ++i) {
      const Tensor& x = sources_[i];
      if (x.numel() == 0) continue;
      const bool one_scale = scales_.empty() || is_number(scale_of(i));
      TensorSpace space(x.sizes(), one_scale && x.is_contiguous() && outs[i].is_contiguous());
      space.add_tensor(Role::output, outs[i]);
      const CastRule rule = add_source(space, i);
      // An element's position is its offset in a dense tensor with the input's dimension order.
      // Each tensor of a list has its own range of positions.
      const u64 first = u64(i) << kStreamShift;
      if (!rule.stochastic) space.add_immediate();
      else if (x.is_non_overlapping_and_dense()) space.add_positions(x.sizes(), x.strides(), first);
      else space.add_positions(x.sizes(), at::infer_dense_strides(x.sizes(), x.strides()), first);
      space.simplify();
      run(rule, space);
    }
  }

  bool run_batched([[maybe_unused]] const OnDevice& device,
                   [[maybe_unused]] TensorList outs) const {
    if constexpr (kHasCuda) {
      // The built-in batch kernels need large kernel parameters (more than 4 KiB).
      if (device.is_cuda && outs.size() > 1 &&
          cuda::device_info(outs[0].get_device()).has_large_parameters) {
        cuda::CastBatch batch(device.stream);
        each_space(outs,
                   [&](const CastRule& rule, const IterSpace& space) { batch.add(rule, space); });
        batch.finish();
        return true;
      }
    }
    return false;
  }

  // Implements overflow="raise". The search is a separate launch before the cast, so that no output
  // has been written when it throws.
  void refuse_overflow(const OnDevice& device) const {
    TORCH_CHECK_VALUE(!device.is_capturing(), (Argument{op_, "overflow"}),
                      " cannot be 'raise' during CUDA graph capture, because it waits for the GPU; "
                      "use 'default' or 'saturate'");
    const Tensor firsts =
        at::full({i64(sources_.size())}, -1, sources_[0].options().dtype(at::kLong));
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Tensor& x = sources_[i];
      if (x.numel() == 0) continue;
      TensorSpace space(x.sizes());
      space.add_immediate();
      const CastRule rule = add_source(space, i);
      space.add_positions(x.sizes(), c10::contiguous_strides(x.sizes()));
      space.simplify(kCastIn);
      u64* first = static_cast<u64*>(firsts.mutable_data_ptr()) + i;
      if (!device.is_cuda) cpu::cast(rule, space, first);
      else if constexpr (kHasCuda) cuda::find_overflow(rule, space, first, device.stream);
    }
    const Tensor found = firsts.cpu();
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (const i64 first = found.const_data_ptr<int64_t>()[i]; first >= 0)
        report_overflow(i, first);
    }
  }

  void report_overflow(size_t i, i64 position) const {
    Tensor element = sources_[i];
    std::vector<c10::SymInt> index(element.dim());
    for (i64 d = element.dim() - 1; d >= 0; --d) {
      const i64 size = element.size(d);
      index[d] = position % size;
      element = element.select(d, position % size);
      position /= size;
    }
    TORCH_CHECK_VALUE(false, source_name(i), " has the value ", format_number(element.cpu()),
                      " at index ", index.size() == 1 ? c10::str(index[0]) : describe(index),
                      ", which", scales_.empty() ? "" : ", once scaled,", " does not fit ",
                      describe(dtype_), "; overflow='saturate' would clamp it");
  }

  const char* op_;
  bool many_;
  TensorList sources_, scales_;
  Tensors held_sources_, held_scales_;
  Tensor seed_;
  ScalarType dtype_;
  DType to_;
  bool saturate_, raise_, stochastic_;
};

Casts half_casts(const Tensor& x, ScalarType dtype, Text overflow) {
  check_half("convert_halfs", x);
  return {"convert_halfs", false, x, dtype, overflow, "nearest", {}, {}};
}

}  // namespace

void check_half(const char* op, const Tensor& x) {
  TORCH_CHECK_TYPE(x.scalar_type() == at::kHalf, (Argument{op, "x"}),
                   " must have dtype torch.float16, got ", describe(x.scalar_type()),
                   "; torchops.cast takes any dtype");
}

Tensor cast(const Tensor& x, ScalarType dtype, Text overflow, Text rounding,
            const OptionalTensor& scale, const OptionalTensor& seed, OptionalFormat memory_format) {
  Casts casts("cast", false, x, dtype, overflow, rounding, as_list(scale), seed);
  casts.check_format(memory_format);
  Tensor out = result_for(x, dtype, memory_format);
  casts.run(out);
  return out;
}

void cast_out(const Tensor& x, ScalarType dtype, Text overflow, Text rounding,
              const OptionalTensor& scale, const OptionalTensor& seed, OptionalFormat memory_format,
              const Tensor& out) {
  Casts casts("cast", false, x, dtype, overflow, rounding, as_list(scale), seed);
  casts.check_format(memory_format);
  casts.check_outs(out);
  if (memory_format && *memory_format != at::MemoryFormat::Preserve) {
    TORCH_CHECK_VALUE(out.is_contiguous(*memory_format), (Argument{"cast", "out"}),
                      " must be dense in the given memory_format, got strides ",
                      describe(out.sym_strides()), "; leave memory_format out to write any layout");
  }
  casts.run(out);
}

Tensors cast_many(TensorList tensors, ScalarType dtype, Text overflow, Text rounding,
                  OptionalList scale, const OptionalTensor& seed) {
  Casts casts("cast_many", true, tensors, dtype, overflow, rounding, as_list(scale), seed);
  Tensors outs;
  outs.reserve(tensors.size());
  for (const Tensor& x : tensors) outs.push_back(result_for(x, dtype));
  casts.run(outs);
  return outs;
}

void cast_many_out(TensorList tensors, ScalarType dtype, Text overflow, Text rounding,
                   OptionalList scale, const OptionalTensor& seed, TensorList out) {
  Casts casts("cast_many", true, tensors, dtype, overflow, rounding, as_list(scale), seed);
  casts.check_outs(out);
  casts.run(out);
}

Tensor convert_halfs(const Tensor& x, ScalarType dtype, Text overflow) {
  Casts casts = half_casts(x, dtype, overflow);
  Tensor out = result_for(x, dtype);
  casts.run(out);
  return out;
}

void convert_halfs_out(const Tensor& x, ScalarType dtype, Text overflow, const Tensor& out) {
  Casts casts = half_casts(x, dtype, overflow);
  casts.check_outs(out);
  casts.run(out);
}

}  // namespace torchops::detail::ops
