// Tensors for the plain kernels.
#include <ATen/ops/empty.h>

#include "checks.h"
#include "operators.h"

namespace torchops::detail::ops {
namespace {

// Checks that `x` is contiguous data, and fills a new tensor by `launch(place, out)`.
template <class Launch>
Tensor run_plain(const char* op, const Tensor& x, ScalarType dtype, Launch launch) {
  const Argument argument{op, "x"};
  check_tensor(argument, x);
  TORCH_CHECK_VALUE(has_data(x), argument, " must hold data, got a meta or fake tensor");
  TORCH_CHECK_VALUE(x.is_contiguous() && !x.is_neg() && !x.is_conj(), argument,
                    " must be contiguous, and not a negated or conjugated view, got shape ",
                    describe(x.sym_sizes()), " with strides ", describe(x.sym_strides()));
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

}  // namespace torchops::detail::ops
