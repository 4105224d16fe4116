// Shape inference for transform. A program holds no sizes, only rules that derive each layout from
// the inputs' layouts, and Shapes evaluates those for one call.
#pragma once

#include "layout.h"
#include "program.h"

namespace torchops::detail::ops {

inline c10::SymInt length_of(const Layout& x) { return x.rank() ? x.sizes.back() : 1; }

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
  // For each output, `results` has its own layout, and `spaces` has that of the elements it is
  // computed from. The two differ for a cross-row reduction and for swizzled scales.
  c10::SmallVector<const Layout*, 8> results, spaces;

 private:
  using Operands = c10::SmallVector<const Layout*, 8>;

  const Layout* evaluate(const LayoutNode& node);
  const Layout* broadcast(const Operands& operands);
  // An integer is represented as a 1-d layout of that length.
  const Layout* number(c10::SymInt value);
  const Layout* resize(const Layout* x, const c10::SymInt& length);
  const Layout* join(const Operands& parts);
  const Layout* widened(int layout, const IndexSet& inputs, size_t count);

  c10::SmallVector<Layout, 20> storage_;  // reserved in full, so that the pointers stay valid
};

}  // namespace torchops::detail::ops
