// The kernel arguments that describe a loop. Each ends in its array of operands, so the host can
// fill in the longest form and pass it to a kernel that declares a shorter one.
#pragma once

#include "../../numeric/divider.h"
#include "../access.h"
#include "tuning.h"

namespace torchops::detail::cuda {

#define TORCHOPS_ARGUMENT const __grid_constant__

// Fewer than 2^31 indices have no more dimensions than this.
constexpr int kLaunchRank = 30;

// Operands that are each one run: `head` single elements, whole packs, and `tail` single elements.
template <int K>
struct Flat {
  u64 packs;
  u32 head, tail;
  u64 address[K];
};

// Operands with any strides, over fewer than 2^31 indices. An index is an element of a strided
// walk, or a tile of a tiled one.
template <int K, int Rank = kLaunchRank>
struct Nest {
  u32 count;
  u32 row;  // elements along dimension 0; dim[0] is padded to a pack if they are fewer
  int rank;
  Divider dim[Rank];
  struct {
    u64 address;
    i64 stride[Rank];
  } operand[K];
};

// Tiles over dimension 0 (columns, along which packs lie) and dimension 1 (rows).
template <int K>
struct Tiling {
  u32 columns, rows;  // of the whole loop
  u32 width;
  Divider height;
  bool stages_outputs;
  struct {
    u32 shared;
    u32 pitch;  // bytes between the staged columns; 0 for an operand that is not staged
    u32 gap;    // more bytes after each pack of columns
    u32 size;
  } operand[K];
};

template <int K, int Rank>
struct Tiles {
  Nest<K, Rank> nest;
  Tiling<K> tiling;
};

TORCHOPS_INLINE constexpr int batch_capacity(int batch_bytes, int entry_bytes) {
  return greater(batch_bytes / entry_bytes, 1);
}

// Several loops for one launch. Loop i owns the blocks from ends[i - 1] up to ends[i].
template <class Entry, int Bytes = kBatchBytes>
struct Batch {
  static constexpr int capacity = batch_capacity(Bytes, sizeof(Entry));

  int count;
  u32 ends[capacity];
  Entry entry[capacity];
};

// A size that an index is divided by; by the Divider unless the launch has huge indices.
struct Dim {
  u64 size;
  Divider divider;

  TORCHOPS_INLINE static Dim of(u64 size) { return {size, Divider::by(lesser(size, 1ull << 31))}; }
  TORCHOPS_INLINE u64 quotient(u64 index, bool is_huge) const {
    return is_huge ? index / size : divider.divide(index).quotient;
  }
};

// Rows (row_plan.h). Every field is whole words, so that the host can write them one by one.
struct RowsHeader {
  u64 workers, ahead, batch_rows, rounds;
  Dim slices;
  Divider parts;
  u32 is_huge;
  u64 totals, reductions;  // between two passes: the address of that many words for each row
};

template <int K, int Sweeps, int Rank>
struct Rows : RowsHeader {
  Dim dim[Rank];
  i64 length[Sweeps];
  struct {
    u64 address;  // for a fold, of its partial sums
    i64 step, stride[Rank];
  } operand[K];
};

// In place of a team's threads: several warps, as many as the block has.
constexpr int kWarps = 64;
constexpr int kMostTeamThreads = 512, kMostCluster = 8;

// Code of a team runs on the GPU, or in the tests on the host; never on both in one build.
#ifdef __CUDACC__
#define TORCHOPS_TEAM TORCHOPS_DEVICE
#else
#define TORCHOPS_TEAM inline
#endif

using detail::Access;

// What is known of a loop when its kernel is compiled. Generated kernels know all of it.
struct NoHints {
  static constexpr int rank = 0, max_rank = kLaunchRank;
  static constexpr bool ragged = true;  // some pack is partial, or spans two rows
  TORCHOPS_INLINE static constexpr Access access(int) { return Access::unknown; }
};

template <class F, class Hints>
using NestOf = Nest<F::operands, Hints::max_rank>;

}  // namespace torchops::detail::cuda
