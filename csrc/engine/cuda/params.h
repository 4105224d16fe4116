// The kernel parameters that describe an iteration space, shared by the planners on the host and
// the kernels. Each struct ends in its array of operands, so the host can fill in the longest form
// and pass it to a kernel that declares a shorter one. K is the number of operands.
#pragma once

#include "../../numeric/divider.h"
#include "../access.h"
#include "tuning.h"

namespace torchops::detail::cuda {

#define TORCHOPS_GRID_CONSTANT const __grid_constant__

// A launch has fewer than 2^31 indices, and so at most this many dimensions of size 2 or more.
constexpr int kMaxLaunchRank = 30;

// The parameters of the flat kernel, whose operands are all contiguous. It handles `head` single
// elements, then whole packs, and then `tail` single elements.
template <int K>
struct FlatParams {
  u64 packs;
  u32 head, tail;
  u64 address[K];
};

// The parameters for operands with any byte strides, over fewer than 2^31 indices. An index stands
// for an element in the strided kernel, and for a tile in the tiled one.
template <int K, int Rank = kMaxLaunchRank>
struct StridedParams {
  u32 count;
  // Dimension 0 has `row` elements. If that is less than a pack, dim[0] is padded to one.
  u32 row;
  int rank;
  Divider dim[Rank];
  struct {
    u64 address;
    i64 stride[Rank];
  } operand[K];
};

// The tiled kernel's tiles, which span dimension 0 (columns, along which packs lie) and dimension 1
// (rows). A staged operand lies in shared memory column after column.
template <int K>
struct TileParams {
  u32 columns, rows;  // These are the sizes of the whole iteration space.
  u32 width;
  Divider height;
  bool stages_outputs;
  struct {
    u32 shared;  // The operand's region starts at this offset in shared memory.
    u32 pitch;   // Staged columns are this many bytes apart; 0 means not staged.
    u32 gap;     // This many bytes of padding follow each pack of columns.
    u32 size;    // An element has this many bytes.
  } operand[K];
};

// One iteration space of a batch of tiled kernels.
template <int K, int Rank>
struct TiledEntry {
  StridedParams<K, Rank> strided;
  TileParams<K> tile_params;
};

TORCHOPS_INLINE constexpr int batch_capacity(int batch_bytes, int entry_bytes) {
  return max_of(batch_bytes / entry_bytes, 1);
}

// Several iteration spaces for one launch. Entry i owns the blocks from ends[i - 1] up to
// ends[i].
template <class Entry, int Bytes = kBatchBytes>
struct Batch {
  static constexpr int capacity = batch_capacity(Bytes, sizeof(Entry));

  int count;
  u32 ends[capacity];
  Entry entry[capacity];
};

// A size by which indices are divided. The fast Divider needs indices below 2^31, so a launch with
// larger ones (`is_huge`) uses 64-bit division.
struct Dim {
  u64 size;
  Divider divider;

  TORCHOPS_INLINE static Dim of(u64 size) { return {size, Divider::by(min_of(size, 1ull << 31))}; }
  TORCHOPS_INLINE u64 quotient(u64 index, bool is_huge) const {
    return is_huge ? index / size : divider.divide(index).quotient;
  }
};

// The row kernel's parameters; row_plan.h defines their terms. RowWorkspace::params writes them
// field by field, so the order matters and they must pack into whole 8-byte words.
struct RowParamsHeader {
  u64 workers, prefetch_distance, rows_per_set, rows_per_worker;
  Dim workers_per_set;
  Divider blocks_per_row;
  u32 is_huge;
  // Between two passes, `saved_reductions` is the address of `reductions` words for each row.
  u64 saved_reductions, reductions;
};

template <int K, int Loops, int Rank>
struct RowParams : RowParamsHeader {
  Dim dim[Rank];
  i64 length[Loops];
  struct {
    u64 address;  // For a cross-row reduction, this points to its partial sums.
    i64 column_stride, stride[Rank];
  } operand[K];
};

// As `group_threads`, this means that a thread group's size is known only at run time, as
// blockDim.x. It exceeds 32, so that min_of(group_threads, 32) is a warp.
constexpr int kRuntimeGroupSize = 64;
constexpr int kMaxGroupThreads = 512, kMaxClusterSize = 8;
// A block that stages transposed outputs takes at least this many rows, so that its cluster has a
// whole 32-byte sector of each column.
constexpr u32 kMinStagedRows = 32 / kMaxClusterSize;

// Marks code that uses a ThreadGroup. It runs on the GPU, or in the tests on the host, but never on
// both in one build.
#ifdef __CUDACC__
#define TORCHOPS_COLLECTIVE TORCHOPS_DEVICE
#else
#define TORCHOPS_COLLECTIVE inline
#endif

using detail::Access;

// An elementwise kernel's traits are what it knows of its iteration space at compile time. These
// know nothing, and a rank of 0 means that it is read at run time. Generated kernels know
// everything.
struct GenericTraits {
  static constexpr int rank = 0, max_rank = kMaxLaunchRank;
  static constexpr bool partial_packs = true;  // A pack may be partial, or span two rows.
  TORCHOPS_INLINE static constexpr Access access(int) { return Access::unknown; }
};

template <class F, class Traits>
using StridedParamsOf = StridedParams<F::operands, Traits::max_rank>;

}  // namespace torchops::detail::cuda
