// Runs programs over a tensor that is divided into quantisation blocks. Some operands have an entry
// for each element, and the others an entry for each block.
#pragma once

#include "launcher.h"
#include "scheme.h"

namespace torchops::detail::ops {

class BlockedTensor {
 public:
  // `elements` gives the shape that is divided, and its memory order gives the positions for random
  // bits.
  BlockedTensor(const Scheme& scheme, const Tensor& elements)
      : scheme_(scheme), elements_(elements), launcher_(elements.device()) {}

  // Writes each block's largest magnitude to `largest`, which is float32. If that is 0-d, the
  // whole tensor is one block, whatever the scheme says.
  void find_abs_max(const Tensor& largest);

  // Runs an elementwise program whose second input has an entry for each block.
  void map(const std::string& program, TensorList inputs, const Tensor& out);

  // Quantises in one launch of the GPU's block-quantisation kernel. Returns false if that kernel
  // does not support these blocks.
  bool try_block_quant(TensorList inputs, const Tensor& data, const Tensor& scale);

 private:
  // An operand, with a byte stride for each dimension of `elements_`.
  struct BlockedOperand {
    Role role;
    u64 address;
    int size;
    at::DimVector strides;
    bool is_per_block;
  };
  using BlockedOperands = c10::SmallVector<BlockedOperand, 6>;

  // Returns the size of a full block along dimension `d`.
  i64 block_of(int d) const;
  BlockedOperand view_of(Role role, const Tensor& x, bool is_per_block) const;
  BlockedOperands views_of(const Launch& launch, TensorList inputs, TensorList outs) const;
  template <class Visit>
  void each_region(const BlockedOperands& views, const Visit& visit) const;

  const Scheme& scheme_;
  const Tensor& elements_;
  Launcher launcher_;
};

}  // namespace torchops::detail::ops
