// Builds the key under which nn.fuse finds the plan for a call whose guard has passed. The guard
// covers the Python values, and each tensor's class, rank, dtype and device. This covers the rest.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "guards.h"

namespace torchops::detail::ops {

// Returns two keys. The first holds what a plan is specialised on: the thread's autograd and
// autocast state, and for each tensor whether it requires grad, the order of its strides, and which
// sizes are 0 or 1 and which strides are 0. The second also holds the sizes and the integers.
// Returns None if no plan may run: under torch.func, forward-mode AD or torch.jit.trace, and for a
// tensor without strides.
inline py::object call_key(const py::tuple& operands) {
  using c10::DispatchKey;
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  // Asking a tensor for its tangent would take its autograd mutex under the GIL. torch takes the
  // two in the other order, so threads that share a parameter could deadlock.
  if (included.has(DispatchKey::FuncTorchDynamicLayerFrontMode) ||
      included.has(DispatchKey::Tracer) || torch::autograd::ForwardADLevel::try_get_by_idx(0))
    return py::none();
  c10::SmallVector<int64_t, 256> words{at::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
                                       c10::impl::TorchDispatchModeTLS::stack_len() > 0};
  for (const at::DeviceType device : {at::kCPU, at::kCUDA}) {
    const bool is_on = at::autocast::is_autocast_enabled(device);
    words.push_back(is_on ? int(at::autocast::get_autocast_dtype(device)) : -1);
  }
  c10::SmallVector<int64_t, 128> numbers;
  for (const py::handle operand : operands) {
    if (PyLong_CheckExact(operand.ptr())) {
      int overflow = 0;
      numbers.push_back(PyLong_AsLongLongAndOverflow(operand.ptr(), &overflow));
      if (overflow) return py::none();
    }
    if (!is_tensor(operand.ptr())) continue;
    const at::Tensor& x = THPVariable_Unpack(operand.ptr());
    if (x.layout() != at::kStrided || x.is_nested() ||
        x.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
      return py::none();
    const at::IntArrayRef sizes = x.sizes(), strides = x.strides();
    words.push_back(x.requires_grad());
    for (size_t d = 0; d < sizes.size(); ++d) {
      int64_t inner = 0;
      for (size_t e = 0; e < sizes.size(); ++e) inner += sizes[e] > 1 && strides[e] < strides[d];
      words.push_back(sizes[d] < 2 ? -1 - sizes[d] : strides[d] == 0 ? -3 : inner);
    }
    numbers.append(sizes.begin(), sizes.end());
  }
  const size_t specialised = words.size();
  words.append(numbers);
  const char* bytes = reinterpret_cast<const char*>(words.data());
  return py::make_tuple(py::bytes(bytes, 8 * specialised), py::bytes(bytes, 8 * words.size()));
}

}  // namespace torchops::detail::ops
