// Works out a program's layouts (torchops/_program/layouts.py) for one call.
#pragma once

#include "layout.h"
#include "program.h"

namespace torchops::detail::ops {

inline c10::SymInt length_of(const Layout& x) { return x.rank() ? x.sizes.back() : 1; }

inline at::SymIntArrayRef leading(at::SymIntArrayRef sizes) {
  return sizes.slice(0, sizes.size() - !sizes.empty());
}

class Shapes {
 public:
  Shapes(const Program& program, TensorList inputs);
  Shapes(const Shapes&) = delete;

  c10::SmallVector<const Layout*, 16> layouts;
  // For each output, its own, and that of the elements it is computed from. They differ for a
  // cross-row reduction, and for a swizzled one.
  c10::SmallVector<const Layout*, 8> results, spaces;

 private:
  using Operands = c10::SmallVector<const Layout*, 8>;

  const Layout* evaluate(const LayoutNode& node);
  const Layout* broadcast(const Operands& operands);
  const Layout* number(c10::SymInt value);
  const Layout* resize(const Layout* x, const c10::SymInt& length);
  const Layout* join(const Operands& parts);
  const Layout* widened(int layout, const IndexSet& inputs, size_t count);

  c10::SmallVector<Layout, 20> storage_;  // reserved in full, so that the pointers stay valid
};

}  // namespace torchops::detail::ops
