// Runs programs over a tensor that is cut into blocks. Some of their inputs and outputs have an
// entry for each element, and the others one for each block.
#pragma once

#include "scheme.h"
#include "starter.h"

namespace torchops::detail::ops {

class Blocked {
 public:
  // `model` has the elements' shape, and its layout numbers them for the noise.
  Blocked(const Scheme& scheme, const Tensor& model, bool as_whole = false)
      : scheme_(scheme), model_(model), as_whole_(as_whole), starter_(model.device()) {}

  // Leaves each block's largest magnitude in `largest`.
  void measure(const Tensor& largest);

  // An elementwise program, whose second input has an entry for each block.
  void map(const std::string& program, TensorList inputs, const Tensor& out);

  // The GPU's one pass. Returns false if it does not take these blocks.
  bool try_in_tiles(TensorList inputs, const Tensor& data, const Tensor& scale);

 private:
  // An operand, with strides in bytes for the model's dimensions.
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
  const Tensor& model_;
  bool as_whole_;
  Starter starter_;
};

}  // namespace torchops::detail::ops
