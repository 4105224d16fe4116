// A loop over rows as the host sees it. Dimension 0 lies along a row, where each operand is a piece
// with the length of its sweep; the other dimensions count the rows.
//
// A fold is an output with stride 0 along the dimensions that it sums. The rows that no fold tells
// apart are a *batch*. A device cuts each batch into slices, sums each slice on its own, and adds
// up those partial sums in a fixed order. Of two folds, one keeps every dimension that the other
// keeps.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <functional>
#include <vector>

#include "../numeric/dtype.h"
#include "loop.h"
#include "swizzle.h"
#include "uses.h"

namespace torchops::detail {

struct RowLoop : Loop {
  struct Piece {
    int sweep;
    Fold fold;
    DType dtype;       // of a fold
    int summand_size;  // and of what it adds: float32 or float64
    Grain grain = Grain::element;
    bool is_swizzled = false;  // the loop then has one dimension of rows, with that of its tiles
  } piece[kMaxOperands];
  int sweeps = 0;
  i64 length[kMaxOperands];
  i64 group = 0;  // elements in a group, if the functor has groups
  int reductions = 0;
  bool is_backward = false, in_place = false;
  bool reduces_groups = false, folds_largest = false;

  RowLoop() {}

  i64 rows() const { return product(1, rank); }
  i64 longest() const { return sweeps ? *std::max_element(length, length + sweeps) : 1; }
  bool is_fold(int k) const { return piece[k].fold != Fold::none; }
  bool is_packed(int k) const { return piece[k].sweep >= 0 && piece[k].grain != Grain::group; }
  bool has(Fold fold) const {
    return std::any_of(piece, piece + count, [&](const Piece& x) { return x.fold == fold; });
  }
  bool folds() const { return has(Fold::columns) || has(Fold::total); }

  // The elements that one entry of an operand stands for.
  i64 per(int k) const {
    return piece[k].grain == Grain::group ? group : piece[k].grain == Grain::pair ? 2 : 1;
  }

  // Whether rows that follow each other in memory may be walked as one.
  bool may_join_rows() const {
    const auto is_swizzled = [](const Piece& x) { return x.is_swizzled; };
    return group && is_separable() && !folds() && length[0] % group == 0 &&
           std::none_of(piece, piece + count, is_swizzled);
  }

  // Whether a row may be cut into parts that know nothing of each other.
  bool is_separable() const { return !reductions && !in_place && sweeps == 1; }

  // Puts the dimensions that folds keep outermost, orders the rest as operand `lead` lies in
  // memory, and merges what it can; with `into_row`, into dimension 0 too. One beside that always
  // remains.
  void arrange(int lead, bool into_row) {
    const auto key = [&](int d) { return std::pair(keepers(d), operand[lead].stride[d]); };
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

  i64 batches() const {
    int d = 1;
    while (d < rank && keepers(d) == 0) ++d;
    return product(d, rank);
  }

  Access access(int k) const {
    const Operand& x = operand[k];
    if (piece[k].is_swizzled) return Access::swizzled;
    if (piece[k].sweep < 0 || is_fold(k) || x.stride[0] == x.size) return Access::adjacent;
    return x.stride[0] == 0 ? Access::repeated : Access::scattered;
  }

  // Where an operand's piece of a row starts.
  u64 address(int k, i64 row) const {
    u64 at = operand[k].address;
    if (piece[k].is_swizzled)
      return at + swizzle::of_row(row, operand[k].stride[0], operand[k].stride[1]);
    for (int d = 1; d < rank; row /= size[d++]) at += row % size[d] * operand[k].stride[d];
    return at;
  }

  // From there to a column, which for a swizzled operand begins a tile.
  i64 offset(int k, i64 column) const {
    if (piece[k].sweep < 0) return 0;
    const i64 entry = column / per(k);
    return (piece[k].is_swizzled ? swizzle::of_column(entry) : entry) * operand[k].stride[0];
  }

 private:
  bool continues_row(int d) const {
    for (int k = 0; k < count; ++k) {
      if (operand[k].stride[d] != size[0] / per(k) * operand[k].stride[0]) return false;
    }
    return true;
  }

  i64 product(int from, int to) const {
    i64 result = 1;
    for (int d = from; d < to; ++d) result *= size[d];
    return result;
  }

  int keepers(int d) const {
    int found = 0;
    for (int k = 0; k < count; ++k) found += is_fold(k) && operand[k].stride[d] != 0;
    return found;
  }
};

// All that a generated kernel knows of its rows when it is compiled. The CPU needs only the first
// three lines.
struct RowVariant {
  int lanes = 0;
  bool ragged = false, keeps = false, carries = false;
  std::array<Access, kMaxOperands> accesses{};
  std::bitset<kMaxOperands> common;  // read again for the next row, as a weight is
  int rank = 0, packs = 0, width = 0, group_width = 0, most_threads = 0;
  bool split = false, clustered = false, streamed = false, in_place = false, holds_groups = false;
  bool looks_ahead = false, folds = false, tight = false, saves_totals = false,
       loads_totals = false;

#define TORCHOPS_EACH_ROW_FIELD(X) \
  X(lanes)                         \
  X(ragged)                        \
  X(keeps)                         \
  X(carries)                       \
  X(looks_ahead)                   \
  X(group_width)                   \
  X(holds_groups)                  \
  X(rank)                          \
  X(packs)                         \
  X(width)                         \
  X(most_threads)                  \
  X(split) X(clustered) X(streamed) X(in_place) X(folds) X(tight) X(saves_totals) X(loads_totals)

  bool operator==(const RowVariant& v) const {
#define TORCHOPS_SAME(field) field == v.field&&
    return TORCHOPS_EACH_ROW_FIELD(TORCHOPS_SAME) common == v.common &&
           !__builtin_memcmp(accesses.data(), v.accesses.data(), sizeof(accesses));
#undef TORCHOPS_SAME
  }
};

// Of two partial results of a fold.
TORCHOPS_INLINE f64 merged(bool takes_largest, f64 a, f64 b) {
  return takes_largest ? Largest<f64>::merge(a, b) : a + b;
}

// The partial sums of one fold, as an array [results][terms][width], and where their totals go.
struct PartialSums {
  u64 partial, out;
  i64 results, terms, width, step;
  DType dtype;
  int summand_size;
  bool takes_largest;
  int rank;
  i64 size[kMaxRank], stride[kMaxRank];  // of the results

  // Each slice of each batch has a row of columns, or one total for each of the row's `parts`.
  static i64 count(const RowLoop& loop, int k, i64 slices, i64 parts) {
    const bool is_total = loop.piece[k].fold == Fold::total;
    return loop.batches() * slices * (is_total ? parts : loop.length[loop.piece[k].sweep]);
  }

  static PartialSums of(const RowLoop& loop, int k, i64 slices, i64 parts, u64 partial) {
    const Operand& x = loop.operand[k];
    const RowLoop::Piece& piece = loop.piece[k];
    const i64 width = piece.fold == Fold::total ? 1 : loop.length[piece.sweep];
    PartialSums sums{
        partial,           x.address, 1, 0, width, x.stride[0], piece.dtype, piece.summand_size,
        loop.folds_largest};
    for (int d = 1; d < loop.rank; ++d) {
      if (x.stride[d] == 0) continue;
      sums.results *= sums.size[sums.rank] = loop.size[d];
      sums.stride[sums.rank++] = x.stride[d];
    }
    sums.terms = count(loop, k, slices, parts) / sums.results / width;
    return sums;
  }

  TORCHOPS_INLINE u64 target(i64 result, i64 column) const {
    u64 at = out + column * step;
    for (int d = 0; d < rank; result /= size[d++]) at += result % size[d] * stride[d];
    return at;
  }
};

// Gives memory that lasts until the loop's work is done.
using Scratch = std::function<void*(i64 bytes)>;

}  // namespace torchops::detail
