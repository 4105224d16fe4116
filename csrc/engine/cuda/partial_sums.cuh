// The last step of a cross-row reduction: it adds up, in a fixed order, the partial sums that the
// row kernel's workers left in scratch memory. A block takes a few neighbouring output elements,
// and its threads share the terms of each.
#pragma once

#include "../../numeric/scalar.h"
#include "../row_space.h"
#include "global_memory.cuh"
#include "params.h"

namespace torchops::detail::cuda {

constexpr int kFinalReductionThreads = 1024;

struct FinalReduction {
  PartialSums sums;
  // A block takes `across` output elements, and `blocks` blocks cover them all.
  u32 across, blocks;

  static FinalReduction of(const PartialSums& sums) {
    const i64 count = sums.results * sums.width;
    u32 across = count >= 4096 ? 32 : count >= 8 ? 8 : 1;
    // With few terms, a block takes more output elements, so that a thread has at least four terms.
    while (across < kFinalReductionThreads && kFinalReductionThreads / across * 4 > sums.terms)
      across *= 2;
    return {sums, across, u32(ceil_div<i64>(count, across))};
  }
};

// Sums every `step`th term from `first`, for the output element whose terms begin at index `start`.
// Each eight are added in their own type, and those sums in float64.
template <class ReduceOp, class T = typename ReduceOp::Type>
TORCHOPS_INLINE f64 sum_of_terms(const PartialSums& sums, i64 start, i64 first, i64 step) {
  const T* terms = global_pointer<const T>(sums.partial) + start;
  f64 total = 0;
  TORCHOPS_UNROLL_BY(2)
  for (i64 term = first; term < sums.terms; term += 8 * step) {
    Pack<T, 8> some;
    TORCHOPS_STATIC_FOR(e, 8) {
      const i64 at = term + e * step;
      some[e] = at < sums.terms ? terms[at * sums.width] : 0;
    }
    total = merge_partials(sums.cross_row_is_max, total, tree_reduce<ReduceOp, 1>(some)[0]);
  }
  return total;
}

template <class ThreadGroup>
TORCHOPS_COLLECTIVE void run_final_reduction(const FinalReduction& job) {
  if (ThreadGroup::block_index() >= job.blocks) return;
  const PartialSums& sums = job.sums;
  const u32 t = ThreadGroup::thread_rank(), step = kFinalReductionThreads / job.across;
  const i64 item = i64(ThreadGroup::block_index()) * job.across + t % job.across;
  const i64 result = item / sums.width, column = item % sums.width;
  const i64 start = result * sums.terms * sums.width + column;
  f64 total = 0;
  if (result < sums.results) {
    const u32 first = t / job.across;
    if (sums.cross_row_is_max) total = sum_of_terms<Max<f32>>(sums, start, first, step);
    else if (sums.accumulator_size == 4) total = sum_of_terms<Sum<f32>>(sums, start, first, step);
    else total = sum_of_terms<Sum<f64>>(sums, start, first, step);
  }
  // A tree reduction merges the threads that share an output element, which are `across` apart.
  u64* const shared = ThreadGroup::template shared<kFinalReductionThreads>();
  for (u32 half = kFinalReductionThreads / 2; half >= job.across; half /= 2) {
    if (t >= half && t < 2 * half) shared[t] = bit_cast<u64>(total);
    ThreadGroup::sync_block();
    if (t < half)
      total = merge_partials(sums.cross_row_is_max, total, bit_cast<f64>(shared[t + half]));
  }
  if (t >= job.across || result >= sums.results) return;
  const u64 target = sums.target(result, column);
#define TORCHOPS_CASE(T) \
  if (sums.dtype == DType::T) *global_pointer<T>(target) = convert<T>(total);
  TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
}

// Launches the final reductions on `stream`. It is defined in partial_sums.cu.
void launch_final_reductions(const std::vector<PartialSums>& reductions, Stream stream);

}  // namespace torchops::detail::cuda
