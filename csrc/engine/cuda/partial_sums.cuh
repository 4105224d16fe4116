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

template <int MaxRank>
struct FinalReduction {
  PartialSumsOf<MaxRank> sums;
  // A block takes `across` output elements, and `blocks` blocks cover them all.
  u32 across, blocks;

  static FinalReduction of(const PartialSums& sums) {
    const i64 count = sums.results * sums.width;
    // `across` decides the order of the sum, which for a single column must not depend on the
    // number of results.
    u32 across = sums.width == 1 || count < 8 ? 1 : count < 4096 ? 8 : 32;
    // With few terms, a block takes more output elements, so that a thread has at least four terms.
    while (across < kFinalReductionThreads && kFinalReductionThreads / across * 4 > sums.terms)
      across *= 2;
    return {sums.with_max_rank<MaxRank>(), across, u32(ceil_div<i64>(count, across))};
  }
};

// Merges every `step`th term from `first`, for the output element whose terms begin at index
// `start`. Each eight are merged in their own type, and those results in the wide one.
template <class ReduceOp, class WideOp, class Sums, class T = typename ReduceOp::Type>
TORCHOPS_INLINE auto merged_terms(const Sums& sums, i64 start, i64 first, i64 step) {
  const T* terms = global_pointer<const T>(sums.partial) + start;
  auto total = WideOp::identity();
  TORCHOPS_UNROLL_BY(2)
  for (i64 term = first; term < sums.terms; term += 8 * step) {
    Pack<T, 8> some;
    TORCHOPS_STATIC_FOR(e, 8) {
      const i64 at = term + e * step;
      some[e] = at < sums.terms ? terms[at * sums.width] : ReduceOp::identity();
    }
    total = WideOp::merge(total, decltype(total)(tree_reduce<ReduceOp, 1>(some)[0]));
  }
  return total;
}

template <class ThreadGroup, int MaxRank, class ReduceOp, class WideOp>
TORCHOPS_COLLECTIVE void run_final_reduction(const FinalReduction<MaxRank>& job, ReduceOp, WideOp) {
  using Wide = typename WideOp::Type;
  const auto& sums = job.sums;
  const u32 t = ThreadGroup::thread_rank(), step = kFinalReductionThreads / job.across;
  const i64 item = i64(ThreadGroup::block_index()) * job.across + t % job.across;
  const i64 result = item / sums.width, column = item % sums.width;
  const i64 start = result * sums.terms * sums.width + column;
  Wide total = WideOp::identity();
  if (result < sums.results)
    total = merged_terms<ReduceOp, WideOp>(sums, start, t / job.across, step);
  // A tree reduction merges the threads that share an output element, which are `across` apart.
  u64* const shared = ThreadGroup::template shared<kFinalReductionThreads>();
  for (u32 half = kFinalReductionThreads / 2; half >= job.across; half /= 2) {
    if (t >= half && t < 2 * half) shared[t] = bit_cast<u64>(total);
    ThreadGroup::sync_block();
    if (t < half) total = WideOp::merge(total, bit_cast<Wide>(shared[t + half]));
  }
  if (t >= job.across || result >= sums.results) return;
  const u64 target = sums.target(result, column);
  total = sums.finished(total);
#define TORCHOPS_CASE(T) \
  if (sums.dtype == DType::T) *global_pointer<T>(target) = convert<T>(total);
  TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
}

template <class ThreadGroup, int MaxRank>
TORCHOPS_COLLECTIVE void run_final_reduction(const FinalReduction<MaxRank>& job) {
  if (ThreadGroup::block_index() >= job.blocks) return;
  job.sums.reduction.dispatch([&](auto op, auto wide_op) TORCHOPS_INLINE_LAMBDA {
    run_final_reduction<ThreadGroup>(job, op, wide_op);
  });
}

// Launches the final reductions on `stream`. It is defined in partial_sums.cu.
void launch_final_reductions(const std::vector<PartialSums>& reductions, Stream stream);

}  // namespace torchops::detail::cuda
