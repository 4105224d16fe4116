// Adds rows into the rows that their indices name, which is the derivative of a gather of rows. A
// fixed order of the sums needs a sort, so this is left to torch.
#pragma once

#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/arange.h>

#include "tensors.h"

namespace torchops::detail::ops {

// Each of `batch` tables has `rows` rows of `width` sums, and gets `count` rows of terms.
struct ScatterSizes {
  i64 batch, count, rows, width;
};

// The tensors are flat, and `indices` is overwritten. An index out of range counts as 0.
inline void scatter_add(const Tensor& terms, const Tensor& indices, const Tensor& sums,
                        ScatterSizes sizes) {
  const auto [batch, count, rows, width] = sizes;
  indices.masked_fill_(indices.ge(rows), 0).clamp_min_(0);
  if (batch > 1)
    indices.view({batch, count}).add_(at::arange(batch, indices.options()).unsqueeze(1), rows);
  const Tensor source = terms.view({batch * count, width});
  Tensor table = sums.zero_().view({batch * rows, width});
  // index_add_ uses atomics on CUDA, and index_put_ does on the CPU.
  if (table.is_cpu()) table.index_add_(0, indices, source);
  else at::_index_put_impl_(table, {indices}, source, /*accumulate=*/true, /*unsafe=*/true);
}

}  // namespace torchops::detail::ops
