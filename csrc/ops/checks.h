// The argument checks that the operators share. They accept both real and fake tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include "tensors.h"

namespace torchops::detail::ops {

// Names an argument in an error message, as in "torchops.cast: out" or "torchops.cast_many:
// out[2]". If `item` is set, "of item 7" follows.
struct Argument {
  const char* op;
  const char* name;
  i64 index = -1;
  i64 item = -1;

  std::string label() const;
};

std::ostream& operator<<(std::ostream& stream, const Argument& argument);

// These format a dtype and a shape as Python prints them.
std::string describe(ScalarType dtype);
std::string describe(at::SymIntArrayRef shape);

DType check_dtype(const Argument& argument, ScalarType dtype);

// Checks that `x` is an ordinary strided tensor on a supported device, and that its storage is
// large enough.
void check_tensor(const Argument& argument, const Tensor& x);

void check_device(const Argument& argument, const Tensor& x, at::Device device);

// Checks the seed of rounding="stochastic". The caller checks its device.
void check_seed(const char* op, const OptionalTensor& seed);

// Compares sizes for a check that raises on a mismatch. Unbacked SymInts are assumed to be equal,
// and a runtime assertion checks that when the compiled code runs.
inline bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated())
    return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

// Checks `x` as check_tensor does, and that it has this shape, dtype and device.
void check_like(const Argument& argument, const Tensor& x, at::SymIntArrayRef shape,
                ScalarType dtype, at::Device device);

// Says which output may be exactly the same view as an input, and so overwrite it in place: none,
// the output with the same index, or any output.
enum class Reuse { never, in_pairs, any };

// The tensors of one argument. Messages name each by its own index, unless `argument.index` is -1.
struct TensorArgument {
  Argument argument;
  TensorList tensors;
  Reuse reuse = Reuse::never;
  // If this is set, it names the tensors in place of `argument`.
  c10::function_ref<Argument(size_t)> name_of = nullptr;
};

// Returns whether two tensors have the same address, shape, strides and element size.
bool is_same_view(const Tensor& a, const Tensor& b);

// Checks the aliasing of a call whose outputs are the first list and whose inputs are the others.
// It throws if any memory is written twice, or is both written and read beyond what `reuse` allows.
void check_overlap(c10::ArrayRef<TensorArgument> lists);

}  // namespace torchops::detail::ops
