// The CPU's channel shuffle for channels that are runs of bytes, as in NCHW. This file is compiled
// once for each instruction set.
#pragma once

#include "../engine/cpu/copy.h"
#include "shuffle.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The shuffle is passed by value because byte stores could alias a reference, and force it to be
// reloaded.
template <class Copy>
void copy_each_plane(const Shuffle s, i64 begin, i64 end, Copy copy) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets;
  for (i64 at = begin; at < end;) {
    // Each iteration copies the planes that lie together in one row of one target.
    const i64 row = at / s.channels, first = at % s.channels, skipped = first % per_target;
    const i64 count = min_of(per_target - skipped, end - at);
    const auto copy_from = [&](auto plane_at) {
      char* to = s.target[first / per_target] + (row * per_target + skipped) * s.plane;
      i64 origin = map.joined_origin(first);
      for (i64 left = count; left > 0; --left, to += s.plane) {
        copy(to, plane_at(origin));
        // The next output channel comes from the next group, or after the last group from the next
        // channel of the first.
        origin += map.group_size;
        if (origin >= s.channels) origin -= s.channels - 1;
      }
    };
    const auto row_of = [&](int part) { return s.source[part] + row * s.source_row_stride[part]; };
    if (s.sources == 1) {
      copy_from([&, start = row_of(0)](i64 origin) { return start + origin * s.plane; });
    } else {
      copy_from([&](i64 origin) {
        const Division divided = map.source_channels.divide(origin);
        return row_of(divided.quotient) + divided.remainder * s.plane;
      });
    }
    at += count;
  }
}

}  // namespace TORCHOPS_ISA

template <class Set>
void copy_planes(IsaTag<Set>, const Shuffle& s, i64 begin, i64 end) {
  const bool prefetches = (end - begin) * s.plane >= kPrefetchFrom &&
                          !fits_fast_cache(2 * s.rows * s.channels * s.plane);
  with_run_copy(s.plane, prefetches, [&](auto copy) { copy_each_plane(s, begin, end, copy); });
}

}  // namespace torchops::detail::cpu
