#include "checks.h"

namespace torchops::detail::ops {
namespace {

View view_of(const Tensor& x, u64 address) {
  View view{address, i64(x.element_size()), {}};
  for (int d = 0; d < x.dim(); ++d) {
    if (x.size(d) > 1) view.dims.push_back({x.stride(d) * view.element_size, x.size(d) - 1});
  }
  return view;
}

// Elements from the first to the last of a tensor that is not empty.
i64 span_of(const Tensor& x) {
  const at::IntArrayRef sizes = x.sizes(), strides = x.strides();
  i64 span = 1;
  for (size_t d = 0; d < sizes.size(); ++d) span += (sizes[d] - 1) * strides[d];
  return span;
}

bool same_steps(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes() || a.element_size() != b.element_size()) return false;
  for (int d = 0; d < a.dim(); ++d) {
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return false;
  }
  return true;
}

}  // namespace

std::string Argument::label() const { return index < 0 ? name : c10::str(name, "[", index, "]"); }

std::ostream& operator<<(std::ostream& stream, const Argument& argument) {
  return stream << "torchops." << argument.op << ": " << argument.label();
}

std::string describe(ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

std::string describe(at::SymIntArrayRef shape) {
  return c10::str("(", c10::Join(", ", shape), shape.size() == 1 ? ",)" : ")");
}

DType check_dtype(const Argument& argument, ScalarType dtype) {
  const auto found = find_dtype(dtype);
  TORCH_CHECK_TYPE(found, argument, " is ", describe(dtype),
                   "; supported are bool, uint8/16/32/64, int8/16/32/64, float16, bfloat16, "
                   "float32, float64, float8_e4m3fn(uz) and float8_e5m2(fnuz)");
  return *found;
}

void check_tensor(const Argument& argument, const Tensor& x) {
  TORCH_CHECK_TYPE(x.defined(), argument, " must be a tensor, got None");
  TORCH_CHECK_TYPE(x.layout() == at::kStrided, argument, " must be a strided tensor, got layout ",
                   x.layout());
  TORCH_CHECK_TYPE(!x.is_nested() && !x.is_quantized(), argument,
                   " must be an ordinary tensor, got a ", x.is_nested() ? "nested" : "quantized",
                   " one");
  const at::Device device = x.device();
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda() || device.is_meta(), argument,
                    " must be on a CPU or CUDA device, got ", device);
  const c10::StorageImpl& storage = *x.storage().unsafeGetStorageImpl();
  if (storage.device_type() == at::kMeta || x.numel() == 0) return;
  const i64 span = x.is_contiguous() ? x.numel() : span_of(x);
  const size_t needed = (x.storage_offset() + span) * x.element_size();
  TORCH_CHECK_VALUE(storage.nbytes() >= needed, argument,
                    " must have data, got a tensor whose storage is freed or too small: it needs ",
                    needed, " bytes and has ", storage.nbytes());
}

void check_device(const Argument& argument, const Tensor& x, at::Device device) {
  TORCH_CHECK_VALUE(x.device() == device, argument, " must be on device ", device, ", got ",
                    x.device());
}

void check_like(const Argument& argument, const Tensor& x, at::SymIntArrayRef shape,
                ScalarType dtype, at::Device device) {
  check_tensor(argument, x);
  TORCH_CHECK_TYPE(x.scalar_type() == dtype, argument, " must have dtype ", describe(dtype),
                   ", got ", describe(x.scalar_type()));
  check_device(argument, x, device);
  bool same_shape = x.dim() == i64(shape.size());
  for (size_t d = 0; same_shape && d < shape.size(); ++d) {
    same_shape = x.sym_sizes()[d].sym_eq(shape[d]).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK_VALUE(same_shape, argument, " must have shape ", describe(shape), ", got ",
                    describe(x.sym_sizes()));
}

void OverlapCheck::add(const Argument& argument, const Tensor& x, i64 pair, bool written) {
  TORCH_CHECK(!written || !x.is_inference() || c10::InferenceMode::is_enabled(), argument,
              " is an inference tensor, which can be written only under torch.inference_mode");
  // Symbolic layouts are checked when the compiled code runs.
  if (x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || x.numel() == 0) return;
  const auto fake_address = [&] {
    const u64 next = u64(fake_addresses_.size()) << 44;
    const u64 start =
        fake_addresses_.emplace(x.storage().unsafeGetStorageImpl(), next).first->second;
    return start + x.storage_offset() * x.element_size();
  };
  const u64 begin = has_data(x) ? reinterpret_cast<u64>(x.const_data_ptr()) : fake_address();
  const bool dense = x.is_non_overlapping_and_dense();
  TORCH_CHECK_VALUE(!written || dense || !overlaps_itself(view_of(x, begin)), argument,
                    " must not overlap itself, got shape ", describe(x.sym_sizes()),
                    " with strides ", describe(x.sym_strides()));
  const i64 bytes = (dense ? x.numel() : span_of(x)) * x.element_size();
  stretches_.push_back({i64(begin), i64(begin) + bytes, 0, u32(uses_.size()), written});
  uses_.push_back({argument, &x, begin, pair, written});
}

void OverlapCheck::check_apart(const Use& written, const Use& other) {
  const Tensor &a = *written.tensor, &b = *other.tensor;
  if (!other.written && other.pair == written.pair && other.pair != kNoPair &&
      other.begin == written.begin && same_steps(a, b)) {
    return;
  }
  TORCH_CHECK_VALUE(!share_memory(view_of(a, written.begin), view_of(b, other.begin)),
                    written.argument, " overlaps ", other.argument.label(),
                    " in memory; an output must be apart from every other tensor, or be its own "
                    "input exactly (same address, shape, strides and element size)");
}

void OverlapCheck::run() {
  each_suspect_pair(
      stretches_.begin(), stretches_.end(),
      [&](size_t i) { return view_of(*uses_[i].tensor, uses_[i].begin); },
      [&](size_t written, size_t other) { check_apart(uses_[written], uses_[other]); });
}

}  // namespace torchops::detail::ops
