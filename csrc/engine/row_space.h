// An iteration space over rows as the host sees it. Dimension 0 lies along a row, where each
// operand is a segment with the length of its loop; the other dimensions count the rows.
//
// A cross-row reduction is an output with stride 0 along the dimensions that it sums. The rows that
// no cross-row reduction tells apart are a *row set*. A device cuts each set into slices, sums each
// slice on its own, and adds up those partial sums in a fixed order. Of two cross-row reductions,
// one keeps every dimension that the other keeps.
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

struct RowSpace : IterSpace {
  struct Segment {
    int loop;
    CrossRow cross_row;
    DType dtype;           // of a cross-row reduction
    int accumulator_size;  // and of what it adds: float32 or float64
    Granularity granularity = Granularity::element;
    // With this, the iteration space has one dimension of rows, with the stride of its tiles.
    bool is_swizzled = false;
  } segment[kMaxOperands];
  int loops = 0;
  i64 length[kMaxOperands];
  i64 quant_group_size = 0;  // elements in a group, if the functor has groups
  int reductions = 0;
  bool program_reduces_across_rows = false, in_place = false;
  bool reduces_quant_groups = false, cross_row_is_max = false;

  RowSpace() {}

  i64 rows() const { return product(1, rank); }
  i64 longest() const { return loops ? *std::max_element(length, length + loops) : 1; }
  bool is_cross_row(int k) const { return segment[k].cross_row != CrossRow::none; }
  bool is_packed(int k) const {
    return segment[k].loop >= 0 && segment[k].granularity != Granularity::quant_group;
  }
  bool has(CrossRow cross_row) const {
    return std::any_of(segment, segment + count,
                       [&](const Segment& x) { return x.cross_row == cross_row; });
  }
  bool reduces_across_rows() const { return has(CrossRow::per_column) || has(CrossRow::scalar); }

  // The elements that one entry of an operand stands for.
  i64 elements_per_entry(int k) const {
    return segment[k].granularity == Granularity::quant_group ? quant_group_size
           : segment[k].granularity == Granularity::pair      ? 2
                                                              : 1;
  }

  // Whether rows that follow each other in memory may be traversed as one.
  bool may_join_rows() const {
    const auto is_swizzled = [](const Segment& x) { return x.is_swizzled; };
    return quant_group_size && is_separable() && !reduces_across_rows() &&
           length[0] % quant_group_size == 0 && std::none_of(segment, segment + count, is_swizzled);
  }

  // Whether a row may be cut into parts that know nothing of each other.
  bool is_separable() const { return !reductions && !in_place && loops == 1; }

  // Puts the dimensions that cross-row reductions keep outermost, orders the rest as operand `lead`
  // lies in memory, and merges what it can; with `into_row`, into dimension 0 too. One beside that
  // always remains.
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

  // Where an operand's segment of a row starts.
  u64 address(int k, i64 row) const {
    u64 at = operand[k].address;
    if (segment[k].is_swizzled)
      return at + swizzle::of_row(row, operand[k].stride[0], operand[k].stride[1]);
    for (int d = 1; d < rank; row /= size[d++]) at += row % size[d] * operand[k].stride[d];
    return at;
  }

  // From there to a column, which for a swizzled operand begins a tile.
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

  int outputs_keeping(int d) const {
    int found = 0;
    for (int k = 0; k < count; ++k) found += is_cross_row(k) && operand[k].stride[d] != 0;
    return found;
  }
};

// All that a generated kernel knows of its rows when it is compiled. The CPU needs only the first
// three lines.
struct RowVariant {
  int pack_size = 0;
  bool partial_packs = false, caches_values = false, caches_quant_group_values = false;
  std::array<Access, kMaxOperands> accesses{};
  std::bitset<kMaxOperands> row_invariant;  // read again for the next row, as a weight is
  int rank = 0, packs_per_thread = 0, group_threads = 0, quant_group_threads = 0, max_threads = 0;
  bool split = false, clustered = false, streamed = false, in_place = false,
       quant_groups_in_registers = false;
  bool prefetches_rows = false, reduces_across_rows = false, checks_last_pack_only = false,
       saves_reductions = false, loads_reductions = false;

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
  X(max_threads)                   \
  X(split)                         \
  X(clustered)                     \
  X(streamed)                      \
  X(in_place)                      \
  X(reduces_across_rows) X(checks_last_pack_only) X(saves_reductions) X(loads_reductions)

  bool operator==(const RowVariant& v) const {
#define TORCHOPS_SAME(field) field == v.field&&
    return TORCHOPS_EACH_ROW_FIELD(TORCHOPS_SAME) row_invariant == v.row_invariant &&
           !__builtin_memcmp(accesses.data(), v.accesses.data(), sizeof(accesses));
#undef TORCHOPS_SAME
  }
};

// Of two partial results of a cross-row reduction.
TORCHOPS_INLINE f64 merge_partials(bool cross_row_is_max, f64 a, f64 b) {
  return cross_row_is_max ? Max<f64>::merge(a, b) : a + b;
}

// The partial sums of one cross-row reduction, as an array [results][terms][width], and where their
// totals go.
struct PartialSums {
  u64 partial, out;
  i64 results, terms, width, step;
  DType dtype;
  int accumulator_size;
  bool cross_row_is_max;
  int rank;
  i64 size[kMaxRank], stride[kMaxRank];  // of the results

  // Each slice of each row set has a row of columns, or one total for each of the row's `parts`.
  static i64 count(const RowSpace& space, int k, i64 slices, i64 parts) {
    const bool is_scalar = space.segment[k].cross_row == CrossRow::scalar;
    return space.row_sets() * slices * (is_scalar ? parts : space.length[space.segment[k].loop]);
  }

  static PartialSums of(const RowSpace& space, int k, i64 slices, i64 parts, u64 partial) {
    const Operand& x = space.operand[k];
    const RowSpace::Segment& segment = space.segment[k];
    const i64 width = segment.cross_row == CrossRow::scalar ? 1 : space.length[segment.loop];
    PartialSums sums{partial,
                     x.address,
                     1,
                     0,
                     width,
                     x.stride[0],
                     segment.dtype,
                     segment.accumulator_size,
                     space.cross_row_is_max};
    for (int d = 1; d < space.rank; ++d) {
      if (x.stride[d] == 0) continue;
      sums.results *= sums.size[sums.rank] = space.size[d];
      sums.stride[sums.rank++] = x.stride[d];
    }
    sums.terms = count(space, k, slices, parts) / sums.results / width;
    return sums;
  }

  TORCHOPS_INLINE u64 target(i64 result, i64 column) const {
    u64 at = out + column * step;
    for (int d = 0; d < rank; result /= size[d++]) at += result % size[d] * stride[d];
    return at;
  }
};

// Gives memory that lasts until the iteration space's work is done.
using Scratch = std::function<void*(i64 bytes)>;

}  // namespace torchops::detail
