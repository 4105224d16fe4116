#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/stable/c/shim.h>

#ifdef TORCHOPS_CUDA
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchops::detail {

// Inside torch's library: at::parallel_for is inline, and would use this compiler's OpenMP runtime,
// which with clang is a second thread pool.
void cpu::parallel_for(i64 count, i64 grain, const std::function<void(i64, i64)>& body) {
  const auto part = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const std::function<void(i64, i64)>*>(context))(begin, end);
  };
  const auto status =
      torch_parallel_for(0, count, grain, part, const_cast<void*>(static_cast<const void*>(&body)));
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torchops: a CPU kernel ran out of memory");
}

namespace ops {

constexpr const char* kBuiltWithoutCuda =
    "torchops was built without CUDA; `python -m torchops info` says why";

std::optional<DType> find_dtype(ScalarType dtype) {
  // clang-format off
  switch (dtype) {
    case ScalarType::Bool:            return DType::b8;
    case ScalarType::Byte:            return DType::u8;
    case ScalarType::UInt16:          return DType::u16;
    case ScalarType::UInt32:          return DType::u32;
    case ScalarType::UInt64:          return DType::u64;
    case ScalarType::Char:            return DType::i8;
    case ScalarType::Short:           return DType::i16;
    case ScalarType::Int:             return DType::i32;
    case ScalarType::Long:            return DType::i64;
    case ScalarType::Half:            return DType::f16;
    case ScalarType::BFloat16:        return DType::bf16;
    case ScalarType::Float:           return DType::f32;
    case ScalarType::Double:          return DType::f64;
    case ScalarType::Float8_e4m3fn:   return DType::e4m3fn;
    case ScalarType::Float8_e5m2:     return DType::e5m2;
    case ScalarType::Float8_e4m3fnuz: return DType::e4m3fnuz;
    case ScalarType::Float8_e5m2fnuz: return DType::e5m2fnuz;
    default:                          return std::nullopt;
  }
  // clang-format on
}

Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, ScalarType dtype,
                at::Device device) {
#ifdef TORCHOPS_CUDA
  if (device.is_cuda()) return at::detail::empty_strided_cuda(sizes, strides, dtype, device);
#endif
  TORCH_CHECK(device.is_cpu(), kBuiltWithoutCuda);
  return at::detail::empty_strided_cpu(sizes, strides, dtype);
}

TensorLoop::TensorLoop(at::IntArrayRef shape) : shape_(shape) {
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    if (*size != 1) add_dim(*size);
  }
}

void TensorLoop::set_strides(Operand& x, at::IntArrayRef sizes, at::IntArrayRef strides) {
  int d = 0;
  for (size_t back = 1; back <= sizes.size(); ++back) {
    if (shape_[shape_.size() - back] == 1) continue;
    const size_t own = sizes.size() - back;
    x.stride[d++] = sizes[own] == 1 ? 0 : strides[own] * x.size;
  }
}

void TensorLoop::add_tensor(Role role, const Tensor& x) {
  const void* data = role == Role::output ? x.mutable_data_ptr() : x.const_data_ptr();
  set_strides(add(role, reinterpret_cast<u64>(data), x.element_size()), x.sizes(), x.strides());
}

void TensorLoop::add_positions(at::IntArrayRef sizes, at::IntArrayRef strides, u64 first) {
  set_strides(add(Role::position, first, 1), sizes, strides);
}

OnDevice::OnDevice(at::Device device) : is_cuda(device.is_cuda()) {
#ifdef TORCHOPS_CUDA
  if (!is_cuda) return;
  guard.reset_device(device);
  stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
#else
  TORCH_CHECK(!is_cuda, kBuiltWithoutCuda);
#endif
}

bool OnDevice::is_capturing() const {
#ifdef TORCHOPS_CUDA
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // The default stream cannot be captured.
  if (stream != nullptr) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

void OnDevice::cast(const CastRule& rule, const Loop& loop) const {
  if constexpr (kHasCuda) {
    if (is_cuda) return cuda::cast(rule, loop, stream);
  }
  cpu::cast(rule, loop);
}

}  // namespace ops
}  // namespace torchops::detail
