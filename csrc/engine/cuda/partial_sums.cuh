// Adds up the partial sums that the workers of a launch left. A block takes a few results side by
// side, and its threads share the terms of each.
#pragma once

#include "../../numeric/scalar.h"
#include "../row_loop.h"
#include "access.cuh"
#include "geometry.h"

namespace torchops::detail::cuda {

constexpr int kSummingThreads = 1024;

struct Summing {
  PartialSums sums;
  u32 across, blocks;  // results in a block

  static Summing of(const PartialSums& sums) {
    const i64 count = sums.results * sums.width;
    u32 across = count >= 4096 ? 32 : count >= 8 ? 8 : 1;
    while (across < kSummingThreads && kSummingThreads / across * 4 > sums.terms) across *= 2;
    return {sums, across, u32(ceil_div<i64>(count, across))};
  }
};

// Every `step`th term from `first`. Eight at a time are added in their own type.
template <class Rule, class T = typename Rule::Type>
TORCHOPS_INLINE f64 sum_of_terms(const PartialSums& sums, i64 start, i64 first, i64 step) {
  const T* terms = global<const T>(sums.partial) + start;
  f64 total = 0;
  TORCHOPS_UNROLL_BY(2)
  for (i64 term = first; term < sums.terms; term += 8 * step) {
    Pack<T, 8> some;
    TORCHOPS_EACH_LANE(e, 8) {
      const i64 at = term + e * step;
      some[e] = at < sums.terms ? terms[at * sums.width] : 0;
    }
    total = merged(sums.takes_largest, total, halved<Rule, 1>(some)[0]);
  }
  return total;
}

template <class Team>
TORCHOPS_TEAM void summing_step(const Summing& job) {
  if (Team::block() >= job.blocks) return;
  const PartialSums& sums = job.sums;
  const u32 t = Team::thread(), step = kSummingThreads / job.across;
  const i64 item = i64(Team::block()) * job.across + t % job.across;
  const i64 result = item / sums.width, column = item % sums.width;
  const i64 start = result * sums.terms * sums.width + column;
  f64 total = 0;
  if (result < sums.results) {
    const u32 first = t / job.across;
    if (sums.takes_largest) total = sum_of_terms<Largest<f32>>(sums, start, first, step);
    else if (sums.summand_size == 4) total = sum_of_terms<Sum<f32>>(sums, start, first, step);
    else total = sum_of_terms<Sum<f64>>(sums, start, first, step);
  }
  u64* const shared = Team::template shared<kSummingThreads>();
  for (u32 half = kSummingThreads / 2; half >= job.across; half /= 2) {
    if (t >= half && t < 2 * half) shared[t] = bit_cast<u64>(total);
    Team::meet_block();
    if (t < half) total = merged(sums.takes_largest, total, bit_cast<f64>(shared[t + half]));
  }
  if (t >= job.across || result >= sums.results) return;
  const u64 target = sums.target(result, column);
#define TORCHOPS_CASE(T) \
  if (sums.dtype == DType::T) *global<T>(target) = convert<T>(total);
  TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
}

// Defined in partial_sums.cu.
void add_up(const std::vector<PartialSums>& folds, Stream stream);

}  // namespace torchops::detail::cuda
