// Shuffles channels that are runs of bytes, as in NCHW. It is compiled once for each instruction
// set.
#pragma once

#include "../engine/cpu/copy.h"
#include "shuffle.h"

namespace torchops::detail::cpu {

template <class Set>
void copy_planes(On<Set>, const Shuffle& s, i64 begin, i64 end) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets, plane = s.plane;
  const bool one_source = s.sources == 1;
  const bool prefetches =
      (end - begin) * plane >= kPrefetchFrom && !fits_quick_cache(2 * s.rows * s.channels * plane);
  for (i64 at = begin; at < end;) {
    // The planes that lie together in one row of one target.
    const i64 row = at / s.channels, first = at % s.channels, skipped = first % per_target;
    const i64 count = lesser(per_target - skipped, end - at);
    char* to = s.target[first / per_target] + (row * per_target + skipped) * plane;
    for (i64 channel = first; channel < first + count; ++channel, to += plane) {
      const Division from =
          one_source ? Division{0, map.joined_origin(channel)} : map.origin(channel);
      const char* source = s.source[from.quotient] + row * s.source_row_stride[from.quotient];
      copy_run(to, source + from.remainder * plane, plane, prefetches);
    }
    at += count;
  }
}

}  // namespace torchops::detail::cpu
