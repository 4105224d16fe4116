// Small helpers for torch's tensors and dtypes, which all the operators share.
#pragma once

#include <ATen/core/Tensor.h>

#include "../engine/iter_space.h"
#include "../numeric/scalar.h"

namespace torchops::detail::ops {

using at::ScalarType;
using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;
using OptionalList = std::optional<TensorList>;
using Tensors = std::vector<Tensor>;

// A list of tensors that something else keeps alive. It does not touch their reference counts,
// because taking a reference to a tensor that Python owns calls into the interpreter.
class BorrowedTensors {
 public:
  BorrowedTensors() = default;
  BorrowedTensors(const BorrowedTensors&) = delete;
  ~BorrowedTensors() { clear(); }

  void reserve(size_t count) { tensors_.reserve(count); }
  void push_back(const Tensor& x) {
    tensors_.push_back(c10::MaybeOwnedTraits<Tensor>::createBorrow(x));
  }
  void clear() {
    for (Tensor& x : tensors_) x.unsafeReleaseTensorImpl();
    tensors_.clear();
  }

  operator TensorList() const { return tensors_; }

 private:
  c10::SmallVector<Tensor, 8> tensors_;
};

inline TensorList as_list(const OptionalTensor& x) {
  return x && x->defined() ? TensorList(*x) : TensorList();
}

inline TensorList as_list(OptionalList xs) { return xs.value_or(TensorList()); }

// Returns the index of tensor i's entry, in a list that has one entry for all or one for each.
inline size_t index_for(TensorList entries, size_t i) { return entries.size() > 1 ? i : 0; }

// Returns the engine's DType for a torch dtype, or nothing if it is not among the 17 supported.
inline std::optional<DType> find_dtype(ScalarType dtype) {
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

// Returns false for meta and fake tensors, for which an operator only checks and allocates.
inline bool has_data(const Tensor& x) { return x.storage().device_type() != at::kMeta; }

// Returns a tensor's address. Asking for that of an output unshares a copy-on-write storage.
inline u64 address_of(const Tensor& x, Role role) {
  return reinterpret_cast<u64>(role == Role::output ? x.mutable_data_ptr() : x.const_data_ptr());
}

// Returns how many elements of storage a non-empty tensor spans, gaps included.
inline i64 span_of(const Tensor& x) {
  if (x.is_non_overlapping_and_dense()) return x.numel();
  const at::IntArrayRef sizes = x.sizes(), strides = x.strides();
  i64 span = 1;
  for (size_t d = 0; d < sizes.size(); ++d) span += (sizes[d] - 1) * strides[d];
  return span;
}

// A "number" is a 0-d CPU tensor. The host reads its value, so it can go with tensors on any
// device.
inline bool is_number(const Tensor& x) { return x.dim() == 0 && x.device().is_cpu(); }

template <class T>
T read_number(const Tensor& x) {
  T value{};
  with_dtype(*find_dtype(x.scalar_type()), [&](auto tag) {
    value = convert<T>(*static_cast<const typename decltype(tag)::type*>(x.const_data_ptr()));
  });
  return value;
}

// Resolves negative and conjugate views, so that kernels can read the values from memory. If there
// are any such views, `held` owns the returned list.
inline TensorList resolve_lazy_views(TensorList tensors, Tensors& held) {
  const auto is_lazy = [](const Tensor& x) { return x.is_neg() || x.is_conj(); };
  if (std::none_of(tensors.begin(), tensors.end(), is_lazy)) return tensors;
  for (const Tensor& x : tensors) held.push_back(x.resolve_neg().resolve_conj());
  return held;
}

// Call this after a kernel has written `out`. If `out` has the negative bit set, its memory must
// hold the negated values.
inline void finish_writing(const Tensor& out) {
  if (out.is_neg()) out._neg_view().neg_();
}

}  // namespace torchops::detail::ops
