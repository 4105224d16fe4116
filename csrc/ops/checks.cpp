// The shared argument checks and their messages. The overlap checks are in overlap.cpp.
#include "checks.h"

namespace torchops::detail::ops {

std::string Argument::label() const {
  const std::string indexed = index < 0 ? name : c10::str(name, "[", index, "]");
  return item < 0 ? indexed : c10::str(indexed, " of item ", item);
}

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
  const size_t needed = (x.storage_offset() + span_of(x)) * x.element_size();
  TORCH_CHECK_VALUE(storage.nbytes() >= needed, argument,
                    " must have data, got a tensor whose storage is freed or too small: it needs ",
                    needed, " bytes and has ", storage.nbytes());
}

void check_device(const Argument& argument, const Tensor& x, at::Device device) {
  TORCH_CHECK_VALUE(x.device() == device, argument, " must be on device ", device, ", got ",
                    x.device());
}

void check_seed(const char* op, const OptionalTensor& seed) {
  const Argument argument{op, "seed"};
  TORCH_CHECK_VALUE(seed && seed->defined(), argument,
                    " is required by the operator for rounding='stochastic'");
  check_tensor(argument, *seed);
  TORCH_CHECK_TYPE(c10::isIntegralType(seed->scalar_type(), false), argument,
                   " must be an integer, got ", describe(seed->scalar_type()));
  TORCH_CHECK_VALUE(seed->sym_numel() == 1, argument, " must have one element, got shape ",
                    describe(seed->sym_sizes()));
}

void check_like(const Argument& argument, const Tensor& x, at::SymIntArrayRef shape,
                ScalarType dtype, at::Device device) {
  check_tensor(argument, x);
  TORCH_CHECK_TYPE(x.scalar_type() == dtype, argument, " must have dtype ", describe(dtype),
                   ", got ", describe(x.scalar_type()));
  check_device(argument, x, device);
  const at::SymIntArrayRef own = x.sym_sizes();
  TORCH_CHECK_VALUE(std::equal(own.begin(), own.end(), shape.begin(), shape.end(), expect_equal),
                    argument, " must have shape ", describe(shape), ", got ", describe(own));
}

}  // namespace torchops::detail::ops
