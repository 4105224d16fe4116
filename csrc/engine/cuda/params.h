// The kernel arguments that describe an iteration space. Each ends in its array of operands, so the
// host can fill in the longest form and pass it to a kernel that declares a shorter one.
#pragma once

#include "../../numeric/divider.h"
#include "../access.h"
#include "tuning.h"

namespace torchops::detail::cuda {

#define TORCHOPS_GRID_CONSTANT const __grid_constant__

// Fewer than 2^31 indices have no more dimensions than this.
constexpr int kMaxLaunchRank = 30;

// Operands that are each one run: `head` single elements, whole packs, and `tail` single elements.
template <int K>
struct FlatParams {
  u64 packs;
  u32 head, tail;
  u64 address[K];
};

// Operands with any strides, over fewer than 2^31 indices. An index is an element of a strided
// kernel, or a tile of a tiled one.
template <int K, int Rank = kMaxLaunchRank>
struct StridedParams {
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
struct TileParams {
  u32 columns, rows;  // of the whole iteration space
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

// A size that an index is divided by; by the Divider unless the launch has huge indices.
struct Dim {
  u64 size;
  Divider divider;

  TORCHOPS_INLINE static Dim of(u64 size) { return {size, Divider::by(min_of(size, 1ull << 31))}; }
  TORCHOPS_INLINE u64 quotient(u64 index, bool is_huge) const {
    return is_huge ? index / size : divider.divide(index).quotient;
  }
};

// Rows (row_plan.h). Every field is whole words, so that the host can write them one by one.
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
    u64 address;  // for a cross-row reduction, of its partial sums
    i64 column_stride, stride[Rank];
  } operand[K];
};

// In place of a thread group's threads: several warps, as many as the block has.
constexpr int kWholeBlock = 64;
constexpr int kMaxGroupThreads = 512, kMaxClusterSize = 8;

// Code of a thread group runs on the GPU, or in the tests on the host; never on both in one build.
#ifdef __CUDACC__
#define TORCHOPS_COLLECTIVE TORCHOPS_DEVICE
#else
#define TORCHOPS_COLLECTIVE inline
#endif

using detail::Access;

// What is known of an iteration space when its kernel is compiled. Generated kernels know all of
// it.
struct GenericTraits {
  static constexpr int rank = 0, max_rank = kMaxLaunchRank;
  static constexpr bool partial_packs = true;  // some pack is partial, or spans two rows
  TORCHOPS_INLINE static constexpr Access access(int) { return Access::unknown; }
};

template <class F, class Traits>
using StridedParamsOf = StridedParams<F::operands, Traits::max_rank>;

}  // namespace torchops::detail::cuda
