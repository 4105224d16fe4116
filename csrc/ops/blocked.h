// Runs programs over a tensor that is cut into blocks. Some of their inputs and outputs have an
// entry for each element, and the others one for each block.
#pragma once

#include "launcher.h"
#include "scheme.h"

namespace torchops::detail::ops {

class BlockedTensor {
 public:
  // `elements` has the elements' shape, and its layout numbers them for the random bits.
  BlockedTensor(const Scheme& scheme, const Tensor& elements, bool as_whole = false)
      : scheme_(scheme), elements_(elements), as_whole_(as_whole), launcher_(elements.device()) {}

  // Leaves each block's largest magnitude in `largest`.
  void find_abs_max(const Tensor& largest);

  // An elementwise program, whose second input has an entry for each block.
  void map(const std::string& program, TensorList inputs, const Tensor& out);

  // The GPU's one pass. Returns false if it does not take these blocks.
  bool try_block_quant(TensorList inputs, const Tensor& data, const Tensor& scale);

 private:
  // An operand, with strides in bytes for the tensor's dimensions.
  struct View {
    Role role;
    u64 address;
    int size;
    at::DimVector strides;
    bool is_per_block;
  };
  using Views = c10::SmallVector<View, 6>;

  i64 block_of(int d) const;
  View view_of(Role role, const Tensor& x, bool is_per_block) const;
  Views views_of(const Launch& launch, TensorList inputs, TensorList outs) const;
  template <class Visit>
  void each_region(const Views& views, const Visit& visit) const;

  const Scheme& scheme_;
  const Tensor& elements_;
  bool as_whole_;
  Launcher launcher_;
};

}  // namespace torchops::detail::ops
