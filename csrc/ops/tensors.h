// From torch's tensors and devices to what the kernels take.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "../kernels.h"
#include "../scalar.h"

namespace torchops::detail::ops {

using at::ScalarType;
using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;
using OptionalList = std::optional<TensorList>;
using Tensors = std::vector<Tensor>;

#ifdef TORCHOPS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

inline TensorList as_list(const OptionalTensor& x) {
  return x && x->defined() ? TensorList(*x) : TensorList();
}

inline TensorList as_list(OptionalList xs) { return xs.value_or(TensorList()); }

// Empty for a dtype outside the 17.
std::optional<DType> find_dtype(ScalarType dtype);

// False for meta and fake tensors. For them an operator checks and allocates, and stops there.
inline bool has_data(const Tensor& x) { return x.storage().device_type() != at::kMeta; }

// A 0-d CPU tensor is read on the host, and so serves any device.
inline bool is_number(const Tensor& x) { return x.dim() == 0 && x.device().is_cpu(); }

template <class T>
T read_number(const Tensor& x) {
  T value{};
  with_dtype(*find_dtype(x.scalar_type()), [&](auto tag) {
    value = convert<T>(*static_cast<const typename decltype(tag)::type*>(x.const_data_ptr()));
  });
  return value;
}

// The tensors with their values in memory. If some are lazy views, `held` keeps the copies.
inline TensorList readable(TensorList tensors, Tensors& held) {
  const auto is_lazy = [](const Tensor& x) { return x.is_neg() || x.is_conj(); };
  if (std::none_of(tensors.begin(), tensors.end(), is_lazy)) return tensors;
  for (const Tensor& x : tensors) held.push_back(x.resolve_neg().resolve_conj());
  return held;
}

// A real tensor, without the trip through the dispatcher.
Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, ScalarType dtype,
                at::Device device);

// Call after a kernel wrote to `out`: a lazily negated view must hold the negatives.
inline void finish_writing(const Tensor& out) {
  if (out.is_neg()) out._neg_view().neg_();
}

// A loop over a shape, to which operands are added with torch's broadcasting.
struct TensorLoop : Loop {
  explicit TensorLoop(at::IntArrayRef shape);

  void add_tensor(Role role, const Tensor& x);
  void add_positions(at::IntArrayRef sizes, at::IntArrayRef strides, u64 first = 0);
  void add_immediate(u64 value = 0) { add(Role::immediate, value, 0); }

 private:
  void set_strides(Operand& x, at::IntArrayRef sizes, at::IntArrayRef strides);

  at::IntArrayRef shape_;
};

// Makes a device current, and knows its current stream.
struct OnDevice {
  explicit OnDevice(at::Device device);

  bool is_capturing() const;
  void cast(const CastRule& rule, const Loop& loop) const;

  c10::OptionalDeviceGuard guard;
  bool is_cuda;
  cuda::Stream stream = nullptr;
};

}  // namespace torchops::detail::ops
