// Shares the rows of a loop among threads, and adds up its folds. What is summed with what depends
// on the shapes alone, and so not on the number of threads.
#include <cstring>
#include <memory>
#include <numeric>

#include "../../numeric/scalar.h"
#include "panel.h"
#include "run.h"
#include "tuning.h"

namespace torchops::detail::cpu {
namespace {

// Calls `visit` with a null pointer to the type in which a fold adds.
template <class Visit>
void with_summand(int size, Visit visit) {
  size == sizeof(f32) ? visit(static_cast<f32*>(nullptr)) : visit(static_cast<f64*>(nullptr));
}

// A task is one part of the rows in one slice of one batch. Without folds, a slice is a row.
class Rows {
 public:
  Rows(RowKernel kernel, const void* functor, const RowLoop& loop, int cost)
      : kernel_(kernel), functor_(functor), loop_(loop), batches_(loop.batches()) {
    const i64 length = loop.longest(), grain = std::max(kGrain / cost, kBlock);
    rows_ = loop.rows() / batches_;
    const i64 unit = loop.group ? std::lcm(swizzle::kColumns * loop.group, kRowLanes) : kRowLanes;
    if (loop.is_separable()) {
      parts_ = std::max<i64>(length / std::max(kPartColumns, unit), 1);
      if (loop.has(Fold::total)) parts_ = std::min(parts_, kMostSlices);
    }
    part_ = parts_ == 1 ? length : length / parts_ / unit * unit;
    slices_ = rows_;
    if (loop.folds()) {
      const i64 least = std::max(grain / part_, kLeastRowsInSlice);
      slices_ = std::max<i64>(std::min(kMostSlices / (batches_ * parts_), rows_ / least), 1);
    }
    slice_ = ceil_div(rows_, slices_);
    slices_ = ceil_div(rows_, slice_);
    grain_ = ceil_div(grain, slice_ * part_);
  }

  void run(const Scratch& scratch) {
    for (int k = 0; k < loop_.count; ++k) {
      if (!loop_.is_fold(k)) continue;
      const i64 bytes = PartialSums::count(loop_, k, slices_, parts_) * sizeof(f64);
      folds_.push_back({k, static_cast<f64*>(std::memset(scratch(bytes), 0, bytes))});
    }
    const i64 tasks = batches_ * slices_ * parts_;
    if (tasks <= grain_) run_tasks(0, tasks);
    else parallel_for(tasks, grain_, [&](i64 begin, i64 end) { run_tasks(begin, end); });
    for (const auto [k, partial] : folds_)
      finish(PartialSums::of(loop_, k, slices_, parts_, reinterpret_cast<u64>(partial)));
  }

 private:
  struct Folded {
    int operand;
    f64* partial;
  };

  // What follows a short row in memory may be read much later, as in a block of a matrix.
  i64 look_ahead(int k) const {
    const int sweep = loop_.piece[k].sweep;
    const i64* stride = loop_.operand[k].stride;
    const i64 bytes = sweep < 0 ? 0 : loop_.length[sweep] / loop_.per(k) * stride[0];
    const bool skips = 0 < bytes && bytes < kLoadAhead && bytes < stride[1];
    return skips ? kLoadAhead / bytes * stride[1] : kLoadAhead;
  }

  void run_tasks(i64 begin, i64 end) const {
    const i64 widest = loop_.longest() - (parts_ - 1) * part_;
    const i64 row_bytes = round_up<i64>(widest, kRowLanes) * sizeof(f64) + 64;
    const i64 kept = variant_for(loop_).keeps ? kMaxKept : 0;
    const i64 sum_bytes = loop_.has(Fold::columns) ? row_bytes : 64;
    const std::unique_ptr<char[]> storage(
        new char[kept * row_bytes + folds_.size() * sum_bytes + 64]);
    char* const buffers = storage.get() + (-reinterpret_cast<u64>(storage.get()) & 63);
    char* const sums = buffers + kept * row_bytes;
    std::memset(sums, 0, folds_.size() * sum_bytes);

    std::vector<Panel> panels;
    for (int k = 0; k < loop_.count; ++k) {
      if (Panel::is_for(loop_, k)) panels.emplace_back(loop_, k);
    }

    i64 ahead[kMaxOperands];
    for (int k = 0; k < loop_.count; ++k) ahead[k] = look_ahead(k);

    RowRun::Piece pieces[kMaxOperands];
    RowRun run{0, pieces, loop_.length, buffers, row_bytes, true, loop_.in_place};
    run.prefetches = loop_.rows() * loop_.longest() >= kPrefetchFrom;
    // Calls the kernel for the rows from `row` up to `last`, or as many as lie evenly.
    const auto start = [&](i64 row, i64 last, i64 column) {
      run.rows = std::min(last - row, loop_.size[1] - row % loop_.size[1]);
      for (int k = 0; k < loop_.count; ++k) {
        const i64* stride = loop_.operand[k].stride;
        pieces[k] = {loop_.address(k, row) + loop_.offset(k, column), stride[0], stride[1],
                     ahead[k]};
        if (loop_.piece[k].is_swizzled) {
          pieces[k].stride = swizzle::kPitch * stride[0];
          run.rows = std::min(run.rows, swizzle::kRun - row % swizzle::kRun);
        }
      }
      for (size_t f = 0; f < folds_.size(); ++f)
        pieces[folds_[f].operand] = {reinterpret_cast<u64>(sums + f * sum_bytes), 0, 0};
      if (!panels.empty()) run.rows = std::min(run.rows, kPanelRows);
      for (Panel& panel : panels) panel.fill(pieces, run);
      kernel_(functor_, run);
      return run.rows;
    };
    if (parts_ == 1 && folds_.empty()) {
      while (begin < end) begin += start(begin, end, 0);
      return;
    }
    for (i64 task = begin; task < end; ++task) {
      const i64 worker = task / parts_, part = task % parts_, batch = worker / slices_;
      const i64 length = part == parts_ - 1 ? widest : part_;
      if (parts_ > 1) run.lengths = &length, run.is_first_part = part == 0;
      i64 row = batch * rows_ + worker % slices_ * slice_;
      for (const i64 last = std::min(row + slice_, (batch + 1) * rows_); row < last;) {
        const i64 stop = std::min(last, row + kRowsInOneSum);
        while (row < stop) row += start(row, stop, part * part_);
        for (size_t f = 0; f < folds_.size(); ++f)
          move_sums(folds_[f], sums + f * sum_bytes, worker, part, run.lengths);
      }
    }
  }

  void move_sums(const Folded& fold, char* sums, i64 worker, i64 part, const i64* lengths) const {
    const RowLoop::Piece& piece = loop_.piece[fold.operand];
    const bool is_total = piece.fold == Fold::total;
    const i64 count = is_total ? 1 : lengths[piece.sweep];
    f64* to = fold.partial + (is_total ? worker * parts_ + part
                                       : worker * loop_.length[piece.sweep] + part * part_);
    with_summand(piece.summand_size, [&](auto* from) {
      from = reinterpret_cast<decltype(from)>(sums);
      for (i64 c = 0; c < count; ++c)
        to[c] = merged(loop_.folds_largest, to[c], std::exchange(from[c], 0));
    });
  }

  static void finish(const PartialSums& sums) {
    const i64 blocks = ceil_div(sums.width, kBlock);
    const i64 grain = ceil_div(kGrain, std::min(sums.width, kBlock) * sums.terms);
    parallel_for(sums.results * blocks, grain, [&](i64 begin, i64 end) {
      for (i64 at = begin; at < end; ++at) {
        const i64 result = at / blocks, first = at % blocks * kBlock;
        const i64 count = std::min(kBlock, sums.width - first);
        f64* total =
            reinterpret_cast<f64*>(sums.partial) + result * sums.terms * sums.width + first;
        for (i64 term = 1; term < sums.terms; ++term) {
          for (i64 c = 0; c < count; ++c)
            total[c] = merged(sums.takes_largest, total[c], total[term * sums.width + c]);
        }
        with_dtype(sums.dtype, [&](auto tag) {
          using T = typename decltype(tag)::type;
          const u64 out = sums.target(result, first);
          for (i64 c = 0; c < count; ++c)
            *reinterpret_cast<T*>(out + c * sums.step) = convert<T>(total[c]);
        });
      }
    });
  }

  RowKernel kernel_;
  const void* functor_;
  const RowLoop& loop_;
  i64 batches_, rows_, slices_, slice_, parts_ = 1, part_, grain_;
  std::vector<Folded> folds_;
};

}  // namespace

RowVariant variant_for(const RowLoop& loop) {
  RowVariant variant;
  const i64* end = loop.length + loop.sweeps;
  variant.lanes = loop.longest() < kRowLanes ? kShortRowLanes : kRowLanes;
  while (loop.group % variant.lanes != 0 && variant.lanes > kShortRowLanes) variant.lanes /= 2;
  const bool pads = loop.in_place || loop.group;
  variant.ragged =
      loop.group % variant.lanes != 0 || std::any_of(loop.length, end, [&](i64 length) {
        return length < variant.lanes || (pads && length % variant.lanes != 0);
      });
  variant.keeps = loop.reductions && !loop.group && loop.longest() <= kKeepUpTo;
  variant.carries = loop.group <= kCarryUpTo;
  for (int k = 0; k < loop.count; ++k)
    variant.accesses[k] = Panel::is_for(loop, k) ? Access::adjacent : loop.access(k);
  return variant;
}

void run(RowKernel kernel, const void* functor, const RowLoop& loop, int cost,
         const Scratch& scratch) {
  Rows(kernel, functor, loop, cost).run(scratch);
}

}  // namespace torchops::detail::cpu
