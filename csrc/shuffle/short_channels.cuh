// The GPU's channel shuffle for channels shorter than 16 bytes, as in channels_last. A block stages
// a tile of whole rows in shared memory, and each thread gathers 16 aligned bytes of a target from
// it at a time.
//
// After a few rows (a period) the 16-byte boundaries fall on the same channels again. A thread
// gathers the same vector of many periods, and so computes its offsets once for the whole tile.
#pragma once

#include "../engine/cuda/staging.cuh"
#include "shuffle.h"

namespace torchops::detail::cuda {

struct ShortChannelShuffle {
  Shuffle parts;
  ChannelMap map;
  int unit;                    // This many bytes move as one element.
  u32 source_row, target_row;  // A row of one source, or of one target, has this many bytes.
  // These divide by the units in a target's row, the units in a plane, the 16-byte vectors in a
  // period of one target, and those vectors in all targets.
  Divider row_units, plane_units, period_vectors, vectors_in_period;
  // `periods_at_once` is the number of periods that a block's threads gather side by side.
  u32 period_rows, tile_rows, periods_at_once;
  u32 shared[kMaxShuffleParts];  // Each source's rows start at this offset in shared memory.
  u32 shared_bytes;

  // Returns the number of rows of `bytes` bytes after which a row starts on a 16-byte boundary
  // again.
  static i64 period_of(i64 bytes) { return 16 / min_of<i64>(bytes & -bytes, 16); }

  static i64 fewest_rows(const Shuffle& s) {
    return max_of(period_of(s.source_row_bytes()), period_of(s.target_row_bytes()));
  }

  // Returns whether the smallest tile fits in shared memory.
  static bool takes(const Shuffle& s) {
    return fewest_rows(s) * s.channels * s.plane + 32 * s.sources <= kMaxSharedBytes;
  }

  explicit ShortChannelShuffle(const Shuffle& s)
      : parts(s),
        map(s),
        unit(s.alignment()),
        source_row(s.source_row_bytes()),
        target_row(s.target_row_bytes()) {
    row_units = Divider::by(target_row / unit);
    plane_units = Divider::by(s.plane / unit);
    period_rows = period_of(target_row);
    period_vectors = Divider::by(period_rows * target_row / 16);
    vectors_in_period = Divider::by(period_vectors.divisor * s.targets);
    periods_at_once = max_of(kThreads / vectors_in_period.divisor, 1u);
    const i64 row_bytes = s.channels * s.plane;
    const i64 tile_bytes =
        min_of(kMaxShuffleTileBytes,
               max_of(s.rows * row_bytes / kShuffleTilesWanted, kMinShuffleTileBytes));
    const i64 turn = periods_at_once * period_rows;  // This many rows give every thread one vector.
    const i64 wanted = max_of<i64>(tile_bytes / row_bytes / turn, 1) * turn;
    tile_rows = max_of<i64>(wanted / fewest_rows(s), 1) * fewest_rows(s);
    shared_bytes = 0;
    for (int p = 0; p < s.sources; ++p) {
      const bool dense = s.source_row_stride[p] == source_row;
      // A dense source keeps its offset from a 16-byte boundary, so that it is staged in aligned
      // vectors.
      shared[p] = shared_bytes + (dense ? u64(s.source[p]) % 16 : 0);
      shared_bytes += tile_rows * source_row + 16;
    }
  }

  u32 blocks() const { return ceil_div<i64>(parts.rows, tile_rows); }

  TORCHOPS_INLINE void stage(char* memory, u32 block, u32 thread) const {
    TORCHOPS_UNROLL_BY(1)
    for (int p = 0; p < parts.sources; ++p) {
      const i64 stride = parts.source_row_stride[p];
      const u64 address = u64(parts.source[p]) + i64(block) * tile_rows * stride;
      copy_runs<true>({address, stride, shared[p], source_row, rows_in(block), source_row}, memory,
                      thread);
    }
  }

  template <class T>
  TORCHOPS_INLINE void gather(const char* memory, u32 block, u32 thread) const {
    constexpr int N = 16 / sizeof(T);
    const u32 bytes = rows_in(block) * target_row;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < vectors_in_period.divisor * periods_at_once; item += kThreads) {
      const Division turn = vectors_in_period.divide(item),
                     divided = period_vectors.divide(turn.remainder);
      const u32 period = turn.quotient, target = divided.quotient, vector = divided.remainder;
      Pack<u32, N> offset;
      TORCHOPS_STATIC_FOR(e, N) offset[e] = shared_offset(target, vector * N + e);
      const u64 to = u64(parts.target[target]) + u64(block) * tile_rows * target_row;
      u32 byte = (period * period_vectors.divisor + vector) * 16;
      const char* from = memory + period * period_rows * source_row;
      TORCHOPS_UNROLL_BY(1)
      for (; byte + 16 <= bytes; byte += periods_at_once * period_vectors.divisor * 16) {
        Pack<T, N> values;
        TORCHOPS_STATIC_FOR(e, N) values[e] = *reinterpret_cast<const T*>(from + offset[e]);
        store_units<16, 16>(to + byte, bit_cast<Raw<16>>(values));
        from += periods_at_once * period_rows * source_row;
      }
      if (byte >= bytes) continue;
      // The target ends within this vector.
      TORCHOPS_STATIC_FOR(e, N) {
        if (byte + e * sizeof(T) < bytes)
          global_pointer<T>(to + byte)[e] = *reinterpret_cast<const T*>(from + offset[e]);
      }
    }
  }

 private:
  TORCHOPS_INLINE u32 rows_in(u32 block) const {
    return min_of<i64>(tile_rows, parts.rows - i64(block) * tile_rows);
  }

  // Returns the offset in shared memory of unit `index` of a target's first period.
  TORCHOPS_INLINE u32 shared_offset(u32 target, u32 index) const {
    const Division row = row_units.divide(index);
    const Division channel = plane_units.divide(target * row_units.divisor + row.remainder);
    const Division from = map.origin(channel.quotient);
    return shared[from.quotient] + row.quotient * source_row +
           (from.remainder * plane_units.divisor + channel.remainder) * unit;
  }
};

}  // namespace torchops::detail::cuda
