// Computes the shape and strides that torch gives the result of an elementwise operation.
// TensorIterator has the same rules, but accepts neither SymInt sizes nor operands that were never
// allocated.
#pragma once

#include <numeric>

#include "checks.h"

namespace torchops::detail::ops {

// The sizes and strides of a tensor, or of an intermediate value that has no memory.
struct Layout {
  at::SymDimVector sizes, strides;
  bool dense = true;
  // If this is set, a result that has this layout as its first operand is row-major.
  bool imposes_row_major = false;

  Layout() = default;
  explicit Layout(const Tensor& x)
      : sizes(x.sym_sizes()),
        strides(x.sym_strides()),
        dense(!x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
              x.is_non_overlapping_and_dense()) {}

  int rank() const { return sizes.size(); }
};

// Compares sizes to choose between paths. It may install a guard, and returns false where unbacked
// SymInts leave the answer open. Checks that raise use expect_equal.
inline bool known_equal(const c10::SymInt& a, const c10::SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated())
    return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).guard_or_false(__FILE__, __LINE__);
}

inline bool known_equal(at::SymIntArrayRef a, at::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const auto& x, const auto& y) { return known_equal(x, y); });
}

inline at::SymDimVector broadcast_shape(c10::ArrayRef<const Layout*> operands) {
  at::SymDimVector shape;
  for (const Layout* x : operands) {
    at::SymDimVector next = shape;
    if (x->rank() > int(next.size())) next.insert(next.begin(), x->rank() - next.size(), 1);
    for (int d = 0; d < x->rank(); ++d) {
      c10::SymInt& size = next[next.size() - x->rank() + d];
      if (known_equal(size, 1)) size = x->sizes[d];
      TORCH_CHECK_VALUE(known_equal(x->sizes[d], 1) || expect_equal(size, x->sizes[d]),
                        (Argument{"transform", "args"}), " must broadcast together, got shapes ",
                        describe(shape), " and ", describe(x->sizes));
    }
    shape = std::move(next);
  }
  return shape;
}

// Returns 1 if dimension `a` should have a larger stride than `b`, -1 if a smaller one, and 0 if no
// operand decides. Operands are asked in order, skipping those that broadcast along either.
inline int compare_dims(c10::ArrayRef<const Layout*> operands, at::SymIntArrayRef shape, int a,
                        int b) {
  for (const Layout* x : operands) {
    const int skipped = shape.size() - x->rank();
    const auto moves = [&](int d) {
      return d >= skipped && !known_equal(x->strides[d - skipped], 0) &&
             (!known_equal(x->sizes[d - skipped], 1) || known_equal(shape[d], 1));
    };
    if (!moves(a) || !moves(b)) continue;
    const c10::SymInt &first = x->strides[a - skipped], &second = x->strides[b - skipped];
    if (first.sym_gt(second).guard_or_false(__FILE__, __LINE__)) return 1;
    if (!known_equal(first, second)) return -1;
    if (shape[a].sym_gt(shape[b]).guard_or_false(__FILE__, __LINE__)) return 1;
  }
  return 0;
}

// Returns the layout that all operands other than 0-d ones share, or null if they differ or it is
// not dense.
inline const Layout* shared_layout(c10::ArrayRef<const Layout*> operands) {
  if (operands.empty() || operands[0]->imposes_row_major) return nullptr;
  const Layout* like = nullptr;
  bool alike = true;
  for (const Layout* x : operands) {
    if (x->rank() == 0) continue;
    if (!like) like = x;
    alike = alike && x->dense && known_equal(x->sizes, like->sizes) &&
            known_equal(x->strides, like->strides);
  }
  return !alike ? nullptr : like ? like : operands[0];
}

inline Layout elementwise_layout(c10::ArrayRef<const Layout*> operands) {
  if (const Layout* shared = shared_layout(operands)) return *shared;
  Layout result;
  result.sizes = broadcast_shape(operands);
  result.imposes_row_major = operands.empty();
  // Sort the dimensions, innermost first. The comparison is not a total order, so this must be an
  // insertion sort that looks past undecided pairs.
  c10::SmallVector<int, 8> order(result.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  for (int next = 1; next < result.rank() && !operands[0]->imposes_row_major; ++next) {
    for (int at = next, before = next - 1; before >= 0; --before) {
      const int side = compare_dims(operands, result.sizes, order[before], order[at]);
      if (side < 0) break;
      if (side > 0) std::swap(order[before], order[at]), at = before;
    }
  }
  result.strides.resize(result.rank());
  c10::SymInt stride = 1;
  for (const int d : order) {
    result.strides[d] = stride;
    stride *= result.sizes[d].max(1);
  }
  return result;
}

}  // namespace torchops::detail::ops
