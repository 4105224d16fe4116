// Helpers for torchops.ort, which wrap ONNX Runtime's memory in tensors and synchronise a stream.
// They run on every CUDA call, and would take tens of microseconds in Python.
#pragma once

#include <ATen/ops/from_blob.h>

#include "../ops/device.h"
#include "compiler.h"

namespace torchops::detail::ops {

// Returns a contiguous tensor over memory that `owner` owns. Kernels that use the memory may still
// be queued when the tensor is freed, so its deleter appends `owner` to `retired` to keep it alive.
inline Tensor adopt(u64 address, const std::vector<int64_t>& shape, ScalarType dtype,
                    at::Device device, py::object owner, py::list retired) {
  const auto retire = [owner = share_ownership(owner), retired = share_ownership(retired)](void*) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    const py::error_scope keeps_a_pending_exception;
    py::list(as_object(retired)).append(as_object(owner));
  };
  return at::for_blob(reinterpret_cast<void*>(address), shape)
      .deleter(retire)
      .options(at::TensorOptions(device).dtype(dtype))
      .target_device(device)
      .make_tensor();
}

inline void bind_external_memory(py::module_& module) {
  module.def("adopt", torch::wrap_pybind_function(adopt));
  module.def("finish_stream", torch::wrap_pybind_function_no_gil([](int device) {
               return OnDevice(at::Device(at::kCUDA, device)).try_synchronize();
             }));
}

}  // namespace torchops::detail::ops
