// Registers torch.ops.example.saxpy_.
#include "saxpy.h"

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

namespace {

void saxpy_(double a, const at::Tensor& x, const at::Tensor& y) {
  TORCH_CHECK_VALUE(
      x.sizes() == y.sizes() && x.device() == y.device() && x.is_contiguous() && y.is_contiguous(),
      "x and y must be contiguous, of one shape and on one device");
  // Autograd finds a write to a tensor that it saved by that tensor's version counter.
  if (!y.is_inference()) y.unsafeGetTensorImpl()->bump_version();
  const float* from = x.const_data_ptr<float>();
  float* to = y.mutable_data_ptr<float>();
#ifdef WITH_CUDA
  if (x.is_cuda()) {
    const c10::cuda::CUDAGuard guard(x.device());
    return saxpy_cuda({c10::cuda::getCurrentCUDAStream()}, a, from, to, x.numel());
  }
#endif
  TORCH_CHECK_VALUE(x.is_cpu(), "this build takes only CPU tensors, got ", x.device());
  saxpy(torchops::Cpu{}, a, from, to, x.numel());
}

}  // namespace

TORCH_LIBRARY(example, library) {
  library.def("saxpy_(float a, Tensor x, Tensor(a!) y) -> ()", saxpy_);
}
