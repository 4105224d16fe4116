// Queues planned launches of the row kernel (row_plan.h) for the batches of row_batches.cuh. An
// item keeps the threads that it would have alone, and so gives the same bits. This is host code
// that needs no GPU.
#pragma once

#include "batch_plan.h"
#include "row_plan.h"

namespace torchops::detail::cuda {

// All that a generated row kernel knows of the items of its batches.
struct RowBatchVariant : RowVariant {
  int batch_bytes;

  bool operator==(const RowBatchVariant& v) const {
    return RowVariant::operator==(v) && batch_bytes == v.batch_bytes;
  }
};

// Two passes must run in order, which two queues would not ensure. Staging numbers its tiles by the
// launch's own blocks. The limit on the blocks keeps a whole batch's below 2^31.
inline bool suits_batch(const RowPlan& plan) {
  return !plan.variant.saves_reductions && !plan.variant.loads_reductions &&
         !plan.variant.stages_outputs &&
         plan.grid.blocks < (1u << 31) / (kRowBatchBytes / sizeof(RowParamsHeader));
}

// The layout of an Item (batches.cuh) that holds RowParams.
struct RowItemLayout {
  int numbers, params_bytes;

  int bytes() const { return 8 * numbers + params_bytes; }

  void add(Queue& queue, const u64* slots, const void* params, u32 blocks) const {
    u64* const entry = static_cast<u64*>(queue.next());
    std::memcpy(std::copy_n(slots, numbers, entry), params, params_bytes);
    queue.add_blocks(blocks);
  }
};

}  // namespace torchops::detail::cuda
