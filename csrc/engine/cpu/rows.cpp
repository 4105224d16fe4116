// Shares the rows of an iteration space among threads, and completes its cross-row reductions. The
// order of every sum is fixed before the tasks are shared out, so results do not depend on the
// number of threads.
#include <memory>
#include <numeric>

#include "../../numeric/scalar.h"
#include "panel.h"
#include "run.h"
#include "tuning.h"

namespace torchops::detail::cpu {
namespace {

// Divides the work into tasks. The `rows_` rows of each row set are cut into `slices_` slices of
// `rows_per_slice_` rows, and a long row without reductions along it into `parts_` parts of
// `columns_per_part_` columns; the last part also takes the remainder. A task is one part of one
// slice, and has its own partial sums. Without cross-row reductions, a slice is a single row.
class RowRunner {
 public:
  RowRunner(RowKernel kernel, const void* functor, const RowSpace& space, int cost)
      : kernel_(kernel), functor_(functor), space_(space), row_sets_(space.row_sets()) {
    const i64 length = space.longest(), grain_size = std::max(kGrainSize / cost, kBlockElements);
    rows_ = space.rows() / row_sets_;
    // A part must begin at a whole pack, and at a whole tile of swizzled scales.
    const i64 unit = space.quant_group_size
                         ? std::lcm(swizzle::kColumns * space.quant_group_size, kRowPackSize)
                         : kRowPackSize;
    if (space.is_separable()) {
      parts_ = std::max<i64>(length / std::max(kPartColumns, unit), 1);
      if (space.has(CrossRow::scalar)) parts_ = std::min(parts_, kMaxSlices);
    }
    columns_per_part_ = parts_ == 1 ? length : length / parts_ / unit * unit;
    slices_ = rows_;
    if (space.reduces_across_rows()) {
      const i64 min_rows = std::max(grain_size / columns_per_part_, kMinRowsPerSlice);
      slices_ = std::max<i64>(std::min(kMaxSlices / (row_sets_ * parts_), rows_ / min_rows), 1);
    }
    rows_per_slice_ = ceil_div(rows_, slices_);
    slices_ = ceil_div(rows_, rows_per_slice_);
    grain_size_ = ceil_div(grain_size, rows_per_slice_ * columns_per_part_);
  }

  void run(const Scratch& scratch) {
    for (int k = 0; k < space_.count; ++k) {
      if (!space_.is_cross_row(k)) continue;
      const i64 count = PartialSums::count(space_, k, slices_, parts_);
      void* const partial = scratch(count * sizeof(u64));
      space_.segment[k].reduction.dispatch(
          [&](auto, auto wide_op) { clear(wide_op, partial, count); });
      cross_row_outputs_.push_back({k, partial});
    }
    const i64 tasks = row_sets_ * slices_ * parts_;
    if (tasks <= grain_size_) run_tasks(0, tasks);
    else parallel_for(tasks, grain_size_, [&](i64 begin, i64 end) { run_tasks(begin, end); });
    for (const auto [k, partial] : cross_row_outputs_) {
      const auto sums = PartialSums::of(space_, k, slices_, parts_, reinterpret_cast<u64>(partial));
      sums.reduction.dispatch([&](auto, auto wide_op) { finish(wide_op, sums); });
    }
  }

 private:
  struct CrossRowOutput {
    int operand;
    void* partial;
  };

  template <class ReduceOp, class T = typename ReduceOp::Type>
  static void clear(ReduceOp, void* sums, i64 count) {
    std::fill_n(static_cast<T*>(sums), count, ReduceOp::identity());
  }

  // The memory after a short row may not be read until much later, as in a block of a matrix. The
  // prefetch then goes a whole number of rows ahead.
  i64 prefetch_distance_of(int k) const {
    const int loop = space_.segment[k].loop;
    const i64* stride = space_.operand[k].stride;
    const i64 bytes = loop < 0 ? 0 : space_.length[loop] / space_.elements_per_entry(k) * stride[0];
    const bool skips = 0 < bytes && bytes < kLoadPrefetchBytes && bytes < stride[1];
    return skips ? kLoadPrefetchBytes / bytes * stride[1] : kLoadPrefetchBytes;
  }

  void run_tasks(i64 begin, i64 end) const {
    const i64 widest = space_.longest() - (parts_ - 1) * columns_per_part_;
    const i64 row_bytes = round_up<i64>(widest, kRowPackSize) * sizeof(f64) + 64;
    const i64 cached = variant_for(space_).caches_values ? kMaxCachedValues : 0;
    const i64 sum_bytes = space_.has(CrossRow::per_column) ? row_bytes : 64;
    const std::unique_ptr<char[]> storage(
        new char[cached * row_bytes + cross_row_outputs_.size() * sum_bytes + 64]);
    char* const buffers = storage.get() + (-reinterpret_cast<u64>(storage.get()) & 63);
    char* const sums = buffers + cached * row_bytes;
    for (size_t f = 0; f < cross_row_outputs_.size(); ++f) {
      const Reduction reduction = space_.segment[cross_row_outputs_[f].operand].reduction;
      reduction.dispatch(
          [&](auto op, auto) { clear(op, sums + f * sum_bytes, sum_bytes / reduction.size()); });
    }

    std::vector<Panel> panels;
    for (int k = 0; k < space_.count; ++k) {
      if (Panel::is_for(space_, k)) panels.emplace_back(space_, k);
    }

    i64 distances[kMaxOperands];
    for (int k = 0; k < space_.count; ++k) distances[k] = prefetch_distance_of(k);

    RowRun::Segment segments[kMaxOperands];
    RowRun run{0, segments, space_.length, buffers, row_bytes, true, space_.in_place};
    run.prefetches = space_.rows() * space_.longest() >= kPrefetchFrom;
    // Calls the kernel for rows [row, last), or for as many of them as are evenly spaced and fit a
    // panel. Returns their number.
    const auto start = [&](i64 row, i64 last, i64 column) {
      run.rows = std::min(last - row, space_.size[1] - row % space_.size[1]);
      for (int k = 0; k < space_.count; ++k) {
        const i64* stride = space_.operand[k].stride;
        segments[k] = {space_.address(k, row) + space_.offset(k, column), stride[0], stride[1],
                       distances[k]};
        if (space_.segment[k].is_swizzled) {
          segments[k].stride = swizzle::kPitch * stride[0];
          run.rows = std::min(run.rows, swizzle::kRun - row % swizzle::kRun);
        }
      }
      for (size_t f = 0; f < cross_row_outputs_.size(); ++f)
        segments[cross_row_outputs_[f].operand] = {reinterpret_cast<u64>(sums + f * sum_bytes), 0,
                                                   0};
      if (!panels.empty()) run.rows = std::min(run.rows, kPanelRows);
      for (Panel& panel : panels) panel.fill(segments, run);
      kernel_(functor_, run);
      return run.rows;
    };
    if (parts_ == 1 && cross_row_outputs_.empty()) {
      while (begin < end) begin += start(begin, end, 0);
      return;
    }
    for (i64 task = begin; task < end; ++task) {
      const i64 worker = task / parts_, part = task % parts_, row_set = worker / slices_;
      const i64 length = part == parts_ - 1 ? widest : columns_per_part_;
      if (parts_ > 1) run.lengths = &length, run.is_first_part = part == 0;
      i64 row = row_set * rows_ + worker % slices_ * rows_per_slice_;
      for (const i64 last = std::min(row + rows_per_slice_, (row_set + 1) * rows_); row < last;) {
        const i64 stop = std::min(last, row + kRowsPerPartialSum);
        while (row < stop) row += start(row, stop, part * columns_per_part_);
        for (size_t f = 0; f < cross_row_outputs_.size(); ++f)
          move_sums(cross_row_outputs_[f], sums + f * sum_bytes, worker, part, run.lengths);
      }
    }
  }

  // Merges the kernel's recent sums into the task's 8-byte partial sums, and clears them.
  void move_sums(const CrossRowOutput& output, char* sums, i64 worker, i64 part,
                 const i64* lengths) const {
    const RowSpace::Segment& segment = space_.segment[output.operand];
    const bool is_scalar = segment.cross_row == CrossRow::scalar;
    const i64 count = is_scalar ? 1 : lengths[segment.loop];
    const i64 first = is_scalar ? worker * parts_ + part
                                : worker * space_.length[segment.loop] + part * columns_per_part_;
    segment.reduction.dispatch([&](auto op, auto wide_op) {
      using Wide = typename decltype(wide_op)::Type;
      auto* const from = reinterpret_cast<typename decltype(op)::Type*>(sums);
      Wide* const to = static_cast<Wide*>(output.partial) + first;
      for (i64 c = 0; c < count; ++c)
        to[c] = wide_op.merge(to[c], Wide(std::exchange(from[c], op.identity())));
    });
  }

  // Merges the partial sums of all tasks in a fixed order, and stores them in the output's dtype.
  template <class WideOp, class Wide = typename WideOp::Type>
  static void finish(WideOp, const PartialSums& sums) {
    const i64 blocks = ceil_div(sums.width, kBlockElements);
    const i64 grain_size = ceil_div(kGrainSize, std::min(sums.width, kBlockElements) * sums.terms);
    parallel_for(sums.results * blocks, grain_size, [&](i64 begin, i64 end) {
      for (i64 at = begin; at < end; ++at) {
        const i64 result = at / blocks, first = at % blocks * kBlockElements;
        const i64 count = std::min(kBlockElements, sums.width - first);
        Wide* total =
            reinterpret_cast<Wide*>(sums.partial) + result * sums.terms * sums.width + first;
        for (i64 term = 1; term < sums.terms; ++term) {
          for (i64 c = 0; c < count; ++c)
            total[c] = WideOp::merge(total[c], total[term * sums.width + c]);
        }
        with_dtype(sums.dtype, [&](auto tag) {
          using T = typename decltype(tag)::type;
          const u64 out = sums.target(result, first);
          for (i64 c = 0; c < count; ++c)
            *reinterpret_cast<T*>(out + c * sums.step) = convert<T>(sums.finished(total[c]));
        });
      }
    });
  }

  RowKernel kernel_;
  const void* functor_;
  const RowSpace& space_;
  i64 row_sets_, rows_, slices_, rows_per_slice_, parts_ = 1, columns_per_part_, grain_size_;
  std::vector<CrossRowOutput> cross_row_outputs_;
};

}  // namespace

RowVariant variant_for(const RowSpace& space) {
  RowVariant variant;
  const i64* end = space.length + space.loops;
  variant.pack_size = space.longest() < kRowPackSize ? kShortRowPackSize : kRowPackSize;
  while (space.quant_group_size % variant.pack_size != 0 && variant.pack_size > kShortRowPackSize)
    variant.pack_size /= 2;
  const bool pads = space.in_place || space.quant_group_size;
  variant.partial_packs =
      space.quant_group_size % variant.pack_size != 0 ||
      std::any_of(space.length, end, [&](i64 length) {
        return length < variant.pack_size || (pads && length % variant.pack_size != 0);
      });
  variant.caches_values =
      space.reductions && !space.quant_group_size && space.longest() <= kMaxCachedRowLength;
  variant.caches_quant_group_values = space.quant_group_size <= kMaxCachedQuantGroupSize;
  for (int k = 0; k < space.count; ++k)
    variant.accesses[k] = Panel::is_for(space, k) ? Access::adjacent : space.access(k);
  return variant;
}

void run(RowKernel kernel, const void* functor, const RowSpace& space, int cost,
         const Scratch& scratch) {
  RowRunner(kernel, functor, space, cost).run(scratch);
}

}  // namespace torchops::detail::cpu
