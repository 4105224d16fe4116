// The argument checks that the operators share. They take real and fake tensors alike.
#pragma once

#include <c10/util/FunctionRef.h>

#include "tensors.h"

namespace torchops::detail::ops {

// Prints as "torchops.cast: out", "torchops.cast_many: out[2]", or in full with "of item 7".
struct Argument {
  const char* op;
  const char* name;
  i64 index = -1;
  i64 item = -1;

  std::string label() const;
};

std::ostream& operator<<(std::ostream& stream, const Argument& argument);

// As Python spells them.
std::string describe(ScalarType dtype);
std::string describe(at::SymIntArrayRef shape);

DType check_dtype(const Argument& argument, ScalarType dtype);

// An ordinary strided tensor on a supported device.
void check_tensor(const Argument& argument, const Tensor& x);

void check_device(const Argument& argument, const Tensor& x, at::Device device);

// The seed of rounding="stochastic", but for its device.
void check_seed(const char* op, const OptionalTensor& seed);

// A size that is not known yet is taken to be equal, and checked when the compiled code runs.
inline bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated())
    return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

void check_like(const Argument& argument, const Tensor& x, at::SymIntArrayRef shape,
                ScalarType dtype, at::Device device);

// Which outputs may be the very same view as an input: none, the one at its place, or any.
enum class Reuse { never, in_pairs, any };

// The tensors of one argument. Unless its `index` is -1, each is named with its own.
struct TensorArgument {
  Argument argument;
  TensorList tensors;
  Reuse reuse = Reuse::never;
  c10::function_ref<Argument(size_t)> name_of = nullptr;  // if given, in place of `argument`
};

// Whether they have the same address, shape, strides and element size.
bool is_same_view(const Tensor& a, const Tensor& b);

// The first list is written and the others are read. Refuses memory that is both, or written twice.
void check_overlap(c10::ArrayRef<TensorArgument> lists);

}  // namespace torchops::detail::ops
