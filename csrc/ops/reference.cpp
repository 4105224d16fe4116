// Checks arguments and allocates results for the plain kernels of torchops.reference.
#include <ATen/ops/empty.h>

#include "../reference/reference.h"
#include "checks.h"
#include "device.h"
#include "operators.h"

#ifdef TORCHOPS_CUDA
#include "../engine/cuda/driver.h"
#endif

namespace torchops::detail::ops {
namespace {

void check_contiguous(const Argument& argument, const Tensor& x) {
  check_tensor(argument, x);
  TORCH_CHECK_VALUE(has_data(x), argument, " must hold data, got a meta or fake tensor");
  TORCH_CHECK_VALUE(x.is_contiguous() && !x.is_neg() && !x.is_conj(), argument,
                    " must be contiguous, and not a negated or conjugated view, got shape ",
                    describe(x.sym_sizes()), " with strides ", describe(x.sym_strides()));
}

// Allocates a result with the shape of `x`, and fills it by calling `launch(place, data)`.
template <class Launch>
Tensor run_plain(const char* op, const Tensor& x, ScalarType dtype, Launch launch) {
  check_contiguous({op, "x"}, x);
  const OnDevice device(x.device());
  Tensor out = at::empty(x.sizes(), x.options().dtype(dtype));
  launch(reference::Place{device.is_cuda, device.stream}, out.mutable_data_ptr());
  return out;
}

}  // namespace

Tensor reference_cast(const Tensor& x, ScalarType dtype) {
  const char* op = "reference.cast";
  const bool narrows = x.scalar_type() == at::kLong && dtype == at::kInt;
  TORCH_CHECK_TYPE(narrows || (x.scalar_type() == at::kInt && dtype == at::kLong),
                   (Argument{op, "x"}),
                   " and dtype must be torch.int64 and torch.int32, in either order, got ",
                   describe(x.scalar_type()), " and ", describe(dtype));
  return run_plain(op, x, dtype, [&](reference::Place place, void* out) {
    const void* in = x.const_data_ptr();
    if (narrows)
      reference::cast(place, static_cast<const i64*>(in), static_cast<i32*>(out), x.numel());
    else reference::cast(place, static_cast<const i32*>(in), static_cast<i64*>(out), x.numel());
  });
}

Tensor reference_convert_halfs(const Tensor& x, ScalarType dtype) {
  const char* op = "reference.convert_halfs";
  check_half(op, x);
  const DType to = check_dtype({op, "dtype"}, dtype);
  return run_plain(op, x, dtype, [&](reference::Place place, void* out) {
    reference::convert_halfs(place, static_cast<const f16*>(x.const_data_ptr()), out, to,
                             x.numel());
  });
}

Tensor reference_shuffle_channel(const Tensor& x, int64_t groups) {
  const char* op = "reference.shuffle_channel";
  check_groups(op, x, groups);
  return run_plain(op, x, x.scalar_type(), [&](reference::Place place, void* out) {
    reference::shuffle_channel(place, x.const_data_ptr(), out, x.element_size(), x.size(0),
                               x.size(1), c10::multiply_integers(x.sizes().slice(2)), groups);
  });
}

Tensor reference_transform(u64 entry, const std::vector<u64>& slots, const Tensors& inputs,
                           ScalarType dtype) {
  const char* op = "reference.transform";
  const Tensor& first = inputs.at(0);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_contiguous({op, "args", i64(i)}, inputs[i]);
    check_like({op, "args", i64(i)}, inputs[i], first.sym_sizes(), inputs[i].scalar_type(),
               first.device());
  }
  return run_plain(op, first, dtype, [&](reference::Place place, void* out) {
    const i64 count = first.numel();
    const void *x = first.const_data_ptr(), *y = inputs.back().const_data_ptr();
    using Function = void (*)(const void*, i64, void*, const void*, const void*);
    if (!place.on_cuda) return reinterpret_cast<Function>(entry)(slots.data(), count, out, x, y);
#ifdef TORCHOPS_CUDA
    if (count == 0) return;
    cuda::launch_generated(reinterpret_cast<void*>(entry), first.get_device(),
                           {u32(ceil_div<i64>(count, cuda::kThreads))}, place.stream,
                           {slots.data(), &count, &out, &x, &y});
#endif
  });
}

}  // namespace torchops::detail::ops
