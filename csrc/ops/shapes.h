// Shape inference for transform. A program holds no sizes, only rules that derive each layout from
// the inputs' layouts, and Shapes evaluates those for one call.
#pragma once

#include "layout.h"
#include "program.h"

namespace torchops::detail::ops {

// Axes are negative, and count from the last. As in broadcasting, a missing one has size 1.
inline c10::SymInt size_of(const Layout& x, i64 axis) {
  return x.rank() + axis < 0 ? 1 : x.sizes[x.rank() + axis];
}

inline c10::SymInt length_of(const Layout& x) { return size_of(x, -1); }

// Returns all sizes but the last.
inline at::SymIntArrayRef leading(at::SymIntArrayRef sizes) {
  return sizes.slice(0, sizes.size() - !sizes.empty());
}

class Shapes {
 public:
  Shapes(const Program& program, TensorList inputs);
  Shapes(const Shapes&) = delete;

  // The inputs' layouts come first, and then one for each LayoutNode of the program.
  c10::SmallVector<const Layout*, 16> layouts;
  c10::SmallVector<const Layout*, 8> results;

  // Describes which sizes are equal, as a backward must know to undo broadcasts. For each layout it
  // lists the rank and a class for each size: 0 for a size of 1, and otherwise a number that only
  // equal sizes of the same axis share.
  c10::SmallVector<int, 64> size_classes(const Program& program) const;

 private:
  using Operands = c10::SmallVector<const Layout*, 8>;

  const Layout* evaluate(const LayoutNode& node);
  const Layout* broadcast(const Operands& operands);
  // An integer is represented as a 1-d layout of that length.
  const Layout* number(c10::SymInt value);
  const Layout* resize(const Layout* x, i64 axis, const c10::SymInt& size);
  const Layout* join(const Operands& parts, i64 axis);
  const Layout* reshape(const Operands& operands, size_t replaced);
  const Layout* permute(const Layout* x, c10::ArrayRef<i64> order);
  Layout& padded(const Layout* x, size_t rank);
  const Layout* widened(int layout, const IndexSet& inputs, size_t count);

  c10::SmallVector<Layout, 24> storage_;  // reserved in full, so that the pointers stay valid
};

}  // namespace torchops::detail::ops
