// Turns a RowPlan (row_plan.h) into the row kernel's parameters (params.h), and allocates the
// scratch memory that they point to. This is host code that needs no GPU.
#pragma once

#include <cstring>

#include "row_plan.h"

namespace torchops::detail::cuda {

// The scratch memory that the passes over one iteration space share: the saved results of each
// row's reductions, and the workers' partial sums.
class RowWorkspace {
 public:
  // These partial sums remain to be added up after the last pass. The caller gives stages[0] and
  // then stages[1] to launch_final_reductions.
  std::vector<PartialSums> stages[2];

  RowWorkspace(const RowSpace& space, const Scratch& scratch) : space_(space), scratch_(scratch) {}

  // Gives the RowParams for a pass, which stay valid until the next call. The host knows that
  // type's template arguments only at run time, and so writes its fields one by one.
  const void* params(const RowPlan& plan) {
    u64* at = words_;
    const auto append = [&](const auto& field) {
      if (at + sizeof(field) / 8 > std::end(words_))
        throw std::invalid_argument("torchops.transform: too many dimensions and operands");
      std::memcpy(at, &field, sizeof(field));
      at += sizeof(field) / 8;
    };
    if (plan.variant.saves_reductions)
      saved_reductions_ = allocate(space_.rows() * space_.reductions * 8);
    const i64 workers_per_set = plan.grid.workers_per_set, blocks_per_row = plan.row.blocks_per_row;
    const u64 rows_per_set = space_.rows() / space_.row_sets();
    append(RowParamsHeader{plan.grid.workers, plan.prefetch_distance, rows_per_set,
                           ceil_div<u64>(rows_per_set, workers_per_set), Dim::of(workers_per_set),
                           Divider::by(blocks_per_row), space_.rows() >= kHugeRows,
                           saved_reductions_, u64(space_.reductions)});
    for (int d = 1; d < space_.rank; ++d) append(Dim::of(space_.size[d]));
    for (int loop = 0; loop < std::max(space_.loops, 1); ++loop)
      append(loop < space_.loops ? space_.length[loop] : 0);
    for (int k = 0; k < space_.count; ++k) {
      u64 address = space_.operand[k].address;
      if (plan.variant.reduces_across_rows && space_.is_cross_row(k)) {
        const i64 count = PartialSums::count(space_, k, workers_per_set, blocks_per_row);
        address = allocate(count * space_.segment[k].reduction.size());
        schedule_final_reduction(
            PartialSums::of(space_, k, workers_per_set, blocks_per_row, address));
      }
      append(address);
      for (int d = 0; d < space_.rank; ++d) append(space_.operand[k].stride[d]);
    }
    params_bytes_ = 8 * (at - words_);
    return words_;
  }

  // Returns the size of what `params` last gave.
  int params_bytes() const { return params_bytes_; }

 private:
  // From this many rows on, an index may be too large for a Divider.
  static constexpr i64 kHugeRows = (1ll << 31) - (1 << 16);

  u64 allocate(i64 bytes) const { return reinterpret_cast<u64>(scratch_(bytes)); }

  // Schedules the final reduction of `sums`. Many terms of few columns would keep few blocks busy,
  // so a first stage views [terms][width] as [terms / S][S * width], where S is kSecondStageTerms.
  // That leaves S terms of each column for the second stage.
  void schedule_final_reduction(PartialSums sums) {
    if (sums.terms >= kTwoStageReductionFrom && sums.terms % kSecondStageTerms == 0) {
      const i64 width = sums.width * kSecondStageTerms, size = sums.reduction.size();
      const u64 between = allocate(sums.results * width * size);
      stages[0].push_back({sums.partial,
                           between,
                           sums.results,
                           sums.terms / kSecondStageTerms,
                           width,
                           size,
                           sums.reduction.dtype,
                           sums.reduction,
                           1,
                           {sums.results},
                           {width * size}});
      sums.partial = between, sums.terms = kSecondStageTerms;
    }
    stages[1].push_back(sums);
  }

  const RowSpace& space_;
  const Scratch& scratch_;
  u64 saved_reductions_ = 0;
  int params_bytes_ = 0;
  u64 words_[2048];
};

}  // namespace torchops::detail::cuda
