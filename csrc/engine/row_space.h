// The host's description of the work of a row kernel, on either device. Dimension 0 lies along a
// row, and the other dimensions count the rows. Each operand is a *segment*, a range of a row's
// columns. Segments of one length are traversed together, by one *loop*.
//
// A cross-row reduction is an output with stride 0 along the dimensions that it sums. The rows that
// every cross-row reduction sums into the same outputs are a *row set*. A device cuts each set into
// slices (on the GPU, one for each worker), sums each slice on its own, and adds up those partial
// sums in a fixed order. Of any two cross-row reductions, one must keep every dimension that the
// other keeps. A maximum or a minimum works as a sum does, and its partial results are called
// partial sums too.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <functional>
#include <vector>

#include "../numeric/dtype.h"
#include "iter_space.h"
#include "row_functor.h"
#include "swizzle.h"

namespace torchops::detail {

// A cross-row reduction's operator, and the type of its terms: f32, f64, i32, i64 or u64.
struct Reduction {
  enum class Op : u8 { sum, mean, max, min } op = Op::sum;
  DType dtype = DType::f32;

  TORCHOPS_INLINE int size() const { return dtype == DType::f32 || dtype == DType::i32 ? 4 : 8; }

  // Calls `visit(ReduceOp{}, WideOp{})`. The two merge terms, and totals in an 8-byte type.
  template <class Visit>
  TORCHOPS_INLINE void dispatch(const Visit& visit) const {
    const auto with = [&](auto term, auto total) TORCHOPS_INLINE_LAMBDA {
      using T = decltype(term);
      using Wide = decltype(total);
      if (op == Op::sum || op == Op::mean) visit(Sum<T>{}, Sum<Wide>{});
      else if (op == Op::max) visit(Max<T>{}, Max<Wide>{});
      else visit(Min<T>{}, Min<Wide>{});
    };
    if (dtype == DType::f32) with(f32(), f64());
    else if (dtype == DType::f64) with(f64(), f64());
    else if (dtype == DType::i32) with(i32(), i64());
    else if (dtype == DType::i64) with(i64(), i64());
    else with(u64(), u64());
  }
};

struct RowSpace : IterSpace {
  struct Segment {
    int loop;  // This indexes `length`, or is kPerRow or kGathered.
    CrossRow cross_row;
    DType dtype;  // A cross-row reduction's output has this dtype.
    Reduction reduction;
    Granularity granularity = Granularity::element;
    // If an operand is swizzled, the iteration space has one dimension of rows, and the operand's
    // stride along it leads from one row of tiles to the next.
    bool is_swizzled = false;
    // If the functor gathers this operand's row, the offset that it computes is a multiple of this
    // many bytes. Otherwise this is 0.
    int gather_alignment = 0;
  } segment[kMaxOperands];
  int loops = 0;
  i64 length[kMaxOperands];
  i64 quant_group_size = 0;  // This is 0 if the functor has no quantisation groups.
  int reductions = 0;        // The functor has this many reductions along a row.
  // `plans_as_backward` holds for every launch of a backward, and for any with a cross-row
  // reduction. `in_place` means that an output overwrites an input, and `syncs_before_stores` that
  // it may be read in an earlier phase, or for another column.
  bool plans_as_backward = false, in_place = false, syncs_before_stores = false;
  int quant_group_reductions = 0;  // It has this many within each quantisation group.
  // With `may_transpose`, the order of a sum along a row may depend on the strides.
  bool may_transpose = false;

  RowSpace() {}

  i64 rows() const { return product(1, rank); }
  i64 longest() const { return loops ? *std::max_element(length, length + loops) : 1; }
  bool is_cross_row(int k) const { return segment[k].cross_row != CrossRow::none; }
  // Returns whether operand `k` is loaded or stored in packs, rather than as single values.
  bool is_packed(int k) const {
    return segment[k].loop >= 0 && segment[k].granularity != Granularity::quant_group;
  }
  bool has(CrossRow cross_row) const {
    return std::any_of(segment, segment + count,
                       [&](const Segment& x) { return x.cross_row == cross_row; });
  }
  bool reduces_across_rows() const { return has(CrossRow::per_column) || has(CrossRow::scalar); }

  // Returns how many elements one entry of operand `k` stands for.
  i64 elements_per_entry(int k) const {
    return segment[k].granularity == Granularity::quant_group ? quant_group_size
           : segment[k].granularity == Granularity::pair      ? 2
                                                              : 1;
  }

  // Returns whether rows that follow each other in memory may be traversed as one longer row.
  bool may_join_rows() const {
    const auto is_swizzled = [](const Segment& x) { return x.is_swizzled; };
    return quant_group_size && is_separable() && !reduces_across_rows() &&
           length[0] % quant_group_size == 0 && std::none_of(segment, segment + count, is_swizzled);
  }

  // Returns whether a row may be cut into parts that are computed independently.
  bool is_separable() const { return !reductions && !syncs_before_stores && loops == 1; }

  // Puts the dimensions that cross-row reductions keep outermost, so that a row set's rows are
  // consecutive. It orders the rest as operand `lead` lies in memory, and merges the dimensions
  // that it can; with `into_row`, also into dimension 0. At least one dimension of rows remains.
  void arrange(int lead, bool into_row) {
    const auto key = [&](int d) { return std::pair(outputs_keeping(d), operand[lead].stride[d]); };
    for (int d = 2; d < rank; ++d) {
      for (int e = d; e > 1 && key(e) < key(e - 1); --e) swap_dims(e, e - 1);
    }
    int kept = 1;
    for (int d = 1; d < rank; ++d) {
      int into = into_row && continues_row(d) ? 0 : 1;
      while (0 < into && into < kept && !continues(into, d)) ++into;
      if (into < kept) size[into] *= size[d];
      else swap_dims(kept++, d);
    }
    rank = kept;
    if (rank == 1) add_dim(1);
    if (into_row) length[0] = size[0];
  }

  // Counts the cross-row reductions that do not sum over dimension `d`.
  int outputs_keeping(int d) const {
    int found = 0;
    for (int k = 0; k < count; ++k) found += is_cross_row(k) && operand[k].stride[d] != 0;
    return found;
  }

  i64 row_sets() const {
    int d = 1;
    while (d < rank && outputs_keeping(d) == 0) ++d;
    return product(d, rank);
  }

  Access access(int k) const {
    const Operand& x = operand[k];
    if (segment[k].is_swizzled) return Access::swizzled;
    if (segment[k].loop < 0 || is_cross_row(k) || x.stride[0] == x.size) return Access::adjacent;
    return x.stride[0] == 0 ? Access::broadcast : Access::scattered;
  }

  // Returns the address at which operand `k`'s segment of a row starts.
  u64 address(int k, i64 row) const {
    u64 at = operand[k].address;
    if (segment[k].is_swizzled)
      return at + swizzle::of_row(row, operand[k].stride[0], operand[k].stride[1]);
    for (int d = 1; d < rank; row /= size[d++]) at += row % size[d] * operand[k].stride[d];
    return at;
  }

  // Returns the bytes from the start of a segment to `column`. For a swizzled operand, that column
  // must begin a tile.
  i64 offset(int k, i64 column) const {
    if (segment[k].loop < 0) return 0;
    const i64 entry = column / elements_per_entry(k);
    return (segment[k].is_swizzled ? swizzle::of_column(entry) : entry) * operand[k].stride[0];
  }

 private:
  bool continues_row(int d) const {
    for (int k = 0; k < count; ++k) {
      if (operand[k].stride[d] != size[0] / elements_per_entry(k) * operand[k].stride[0])
        return false;
    }
    return true;
  }

  i64 product(int from, int to) const {
    i64 result = 1;
    for (int d = from; d < to; ++d) result *= size[d];
    return result;
  }
};

// All that a generated row kernel knows when it is compiled, and so its cache key. The code
// generator writes it out as the kernel's `Traits`. The CPU needs only the fields up to `accesses`;
// cuda/row_plan.h chooses them all for the GPU.
// - partial_packs: a row need not be a whole number of packs.
// - caches_values: costly values are kept from one phase to the next, not computed again.
// - caches_quant_group_values: the same holds between the loops over a quantisation group.
// - row_invariant: every row of a thread reads the same memory of this input, as with a weight.
// - rank: this many dimensions count the rows.
// - group_threads: a thread group has this many threads, or kRuntimeGroupSize.
// - quant_group_threads: this many threads share a quantisation group.
// - launch_bound: this is the first argument of __launch_bounds__.
// - split: blocks that never synchronise share a row.
// - clustered: the blocks of a cluster share a row.
// - transposed: a warp's lanes take neighbouring rows, because the rows lie side by side in memory.
// - streamed: the row is not held in registers, and is read again for each phase.
// - quant_groups_in_registers: a quantisation group is one held pack of each of its threads.
// - prefetches_rows: a thread group prefetches the row of a later one into L2.
// - checks_last_pack_only: only a thread's last pack needs a bounds check.
// - stages_outputs: transposed one-byte outputs pass through a cluster's shared memory.
// - saves_reductions, loads_reductions: this is the first, or the second, of two passes.
struct RowVariant {
  int pack_size = 0;
  bool partial_packs = false, caches_values = false, caches_quant_group_values = false;
  std::array<Access, kMaxOperands> accesses{};
  std::bitset<kMaxOperands> row_invariant;
  int rank = 0, packs_per_thread = 0, group_threads = 0, quant_group_threads = 0, launch_bound = 0;
  bool split = false, clustered = false, transposed = false, streamed = false, in_place = false,
       syncs_before_stores = false, quant_groups_in_registers = false;
  bool prefetches_rows = false, reduces_across_rows = false, checks_last_pack_only = false,
       saves_reductions = false, loads_reductions = false, stages_outputs = false;

#define TORCHOPS_EACH_ROW_FIELD(X) \
  X(pack_size)                     \
  X(partial_packs)                 \
  X(caches_values)                 \
  X(caches_quant_group_values)     \
  X(prefetches_rows)               \
  X(quant_group_threads)           \
  X(quant_groups_in_registers)     \
  X(rank)                          \
  X(packs_per_thread)              \
  X(group_threads)                 \
  X(launch_bound)                  \
  X(split)                         \
  X(clustered)                     \
  X(transposed)                    \
  X(streamed)                      \
  X(in_place)                      \
  X(stages_outputs)                \
  X(syncs_before_stores)           \
  X(reduces_across_rows) X(checks_last_pack_only) X(saves_reductions) X(loads_reductions)

  bool operator==(const RowVariant& v) const {
#define TORCHOPS_SAME(field) field == v.field&&
    return TORCHOPS_EACH_ROW_FIELD(TORCHOPS_SAME) row_invariant == v.row_invariant &&
           !__builtin_memcmp(accesses.data(), v.accesses.data(), sizeof(accesses));
#undef TORCHOPS_SAME
  }
};

// The partial sums of one cross-row reduction, and where their totals go. `partial` points to an
// array [results][terms][width], which is summed over `terms`. A result is one row of the output at
// `out`, with `width` columns that lie `step` bytes apart.
template <int MaxRank>
struct PartialSumsOf {
  u64 partial, out;
  i64 results, terms, width, step;
  DType dtype;
  Reduction reduction;
  int rank;
  i64 size[MaxRank], stride[MaxRank];  // These place the results in the output.
  f64 elements = 0;                    // A mean divides its totals by this. Otherwise it is 0.

  // Returns the number of partial sums. Each slice of each row set has one for each column or, for
  // a scalar reduction, one for each of the `parts` into which a row is split.
  static i64 count(const RowSpace& space, int k, i64 slices, i64 parts) {
    const bool is_scalar = space.segment[k].cross_row == CrossRow::scalar;
    return space.row_sets() * slices * (is_scalar ? parts : space.length[space.segment[k].loop]);
  }

  static PartialSumsOf of(const RowSpace& space, int k, i64 slices, i64 parts, u64 partial) {
    const Operand& x = space.operand[k];
    const RowSpace::Segment& segment = space.segment[k];
    const i64 width = segment.cross_row == CrossRow::scalar ? 1 : space.length[segment.loop];
    PartialSumsOf sums{partial,       x.address,        1, 0, width, x.stride[0],
                       segment.dtype, segment.reduction};
    for (int d = 1; d < space.rank; ++d) {
      if (x.stride[d] == 0) continue;
      sums.results *= sums.size[sums.rank] = space.size[d];
      sums.stride[sums.rank++] = x.stride[d];
    }
    sums.terms = count(space, k, slices, parts) / sums.results / width;
    if (segment.reduction.op == Reduction::Op::mean) {
      const i64 columns = segment.loop < 0 ? 1 : space.length[segment.loop];
      sums.elements = space.rows() / sums.results * (columns / width);
    }
    return sums;
  }

  // Returns a copy with room for `Rank` dimensions, which must be at least `rank`.
  template <int Rank>
  PartialSumsOf<Rank> with_max_rank() const {
    PartialSumsOf<Rank> sums{partial, out, results, terms, width, step, dtype, reduction, rank};
    std::copy_n(size, rank, sums.size), std::copy_n(stride, rank, sums.stride);
    sums.elements = elements;
    return sums;
  }

  template <class Wide>
  TORCHOPS_INLINE Wide finished(Wide total) const {
    return elements ? Wide(total / elements) : total;
  }

  TORCHOPS_INLINE u64 target(i64 result, i64 column) const {
    u64 at = out + column * step;
    for (int d = 0; d < rank; result /= size[d++]) at += result % size[d] * stride[d];
    return at;
  }
};

using PartialSums = PartialSumsOf<kMaxRank>;

// Allocates scratch memory that lasts until the iteration space's work is done.
using Scratch = std::function<void*(i64 bytes)>;

}  // namespace torchops::detail
