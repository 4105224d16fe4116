// The CPU's channel shuffle for channels that are single elements, as in channels_last. This file
// is compiled once for each instruction set.
#pragma once

#include "../numeric/dtype.h"
#include "shuffle.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// Calls `body(j)` for j in [0, count), in blocks of a constant length. With a constant number of
// ways in `body`, the compiler turns a block into vector permutes. The last block overlaps the one
// before it, so short rows need no scalar tail.
template <int Block, class Body>
TORCHOPS_INLINE void in_blocks(i64 count, Body body) {
  if (count >= Block) {
    for (i64 first = 0; first < count; first += Block) {
      const i64 start = min_of(first, count - Block);
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int j = 0; j < Block; ++j) body(start + j);
    }
  } else if constexpr (Block >= 16) {
    in_blocks<Block / 2>(count, body);
  } else {
    for (i64 j = 0; j < count; ++j) body(j);
  }
}

// Shuffles `Ways` groups by interleaving them. Returns false, having done nothing, unless each
// source holds whole groups and each target takes an equal range of every group.
template <int Ways, class T>
bool interleave(const Shuffle& s, i64 begin, i64 end) {
  if (s.groups != Ways || Ways % s.sources != 0 || s.channels / Ways % s.targets != 0) return false;
  const i64 length = s.channels / Ways, count = length / s.targets;
  const int targets = s.targets, per_source = Ways / s.sources;
  const T* group[Ways];
  i64 stride[Ways];
  for (int i = 0; i < Ways; ++i) {
    stride[i] = s.source_row_stride[i / per_source] / i64(sizeof(T));
    group[i] = reinterpret_cast<const T*>(s.source[i / per_source]) + i % per_source * length;
  }
  for (i64 row = begin; row < end; ++row) {
    for (int t = 0; t < targets; ++t) {
      T* to = reinterpret_cast<T*>(s.target[t]) + row * count * Ways;
      const T* from[Ways];
      for (int i = 0; i < Ways; ++i) from[i] = group[i] + row * stride[i] + t * count;
      in_blocks<32 / sizeof(T)>(count, [&](i64 j) {
        for (int i = 0; i < Ways; ++i) to[j * Ways + i] = from[i][j];
      });
    }
  }
  return true;
}

// Shuffles groups of `Ways` channels by deinterleaving them into `Ways` runs. Returns false, having
// done nothing, unless each source holds whole groups and each target whole runs.
template <int Ways, class T>
bool deinterleave(const Shuffle& s, i64 begin, i64 end) {
  if (s.groups * Ways != s.channels || Ways % s.targets != 0 || s.groups % s.sources != 0)
    return false;
  const i64 length = s.groups, count = length / s.sources;
  const int sources = s.sources, per_target = Ways / s.targets;
  T* run[Ways];
  for (int i = 0; i < Ways; ++i) {
    run[i] = reinterpret_cast<T*>(s.target[i / per_target]) + i % per_target * length;
  }
  for (i64 row = begin; row < end; ++row) {
    for (int p = 0; p < sources; ++p) {
      const T* from = reinterpret_cast<const T*>(s.source[p] + row * s.source_row_stride[p]);
      T* to[Ways];
      for (int i = 0; i < Ways; ++i) to[i] = run[i] + row * per_target * length + p * count;
      in_blocks<32 / sizeof(T)>(count, [&](i64 j) {
        for (int i = 0; i < Ways; ++i) to[i][j] = from[j * Ways + i];
      });
    }
  }
  return true;
}

// Does any shuffle. It moves one channel of eight rows at a time, which amortises the index
// arithmetic.
template <class T>
void move_channels(const Shuffle& s, i64 begin, i64 end) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets;
  for (i64 first = begin; first < end; first += 8) {
    const i64 last = min_of(first + 8, end);
    for (int t = 0; t < s.targets; ++t) {
      for (i64 c = 0; c < per_target; ++c) {
        const Division origin = map.origin(t * per_target + c);
        const T* from = reinterpret_cast<const T*>(s.source[origin.quotient]) + origin.remainder;
        const i64 stride = s.source_row_stride[origin.quotient] / i64(sizeof(T));
        T* to = reinterpret_cast<T*>(s.target[t]) + c;
        for (i64 row = first; row < last; ++row) to[row * per_target] = from[row * stride];
      }
    }
  }
}

template <class T, int... Ways>
void shuffle_rows_of(const Shuffle& s, i64 begin, i64 end) {
  if ((interleave<Ways, T>(s, begin, end) || ...)) return;
  if ((deinterleave<Ways, T>(s, begin, end) || ...)) return;
  move_channels<T>(s, begin, end);
}

}  // namespace TORCHOPS_ISA

// The vectorised kernels cover the group counts of the ShuffleNet families.
template <class Set>
void shuffle_rows(IsaTag<Set>, const Shuffle& s, i64 begin, i64 end) {
  with_size(s.plane, [&](auto tag) {
    shuffle_rows_of<typename decltype(tag)::type, 2, 3, 4, 8>(s, begin, end);
  });
}

}  // namespace torchops::detail::cpu
