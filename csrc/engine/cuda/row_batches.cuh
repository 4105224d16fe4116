// The row kernel over a batch (batch_plan.h). Each block looks up its item, and runs the row
// kernel's body on that item's parameters. All the items of a batch have one size of block and of
// cluster, so a cluster never spans two of them.
#pragma once

#include "batches.cuh"
#include "row_kernel.cuh"

namespace torchops::detail::cuda {

template <class Traits, class ThreadGroup, class F, class Entry, int Bytes>
TORCHOPS_COLLECTIVE void run_row_item(const F& f, const Batch<Entry, Bytes>& batch) {
  const BatchPosition position = locate_in_batch(batch, ThreadGroup::block_index());
  const Entry& item = batch.entry[position.entry];
  run_rows<Traits, ThreadGroup>(item.bind(f), item.params, position.block);
}

}  // namespace torchops::detail::cuda
