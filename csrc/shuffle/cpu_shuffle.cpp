// The shuffle on the CPU.
#include <cstring>

#include "../engine/cpu/run.h"
#include "../engine/cpu/tuning.h"
#include "interleave.h"

namespace torchops::detail::cpu {
namespace {

// Copies planes [begin, end), counted over all rows and output channels.
void copy_planes(const Shuffle& s, i64 begin, i64 end) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets, plane = s.plane;
  const bool one_source = s.sources == 1;
  for (i64 at = begin; at < end;) {
    // The planes that lie together in one row of one target.
    const i64 row = at / s.channels, first = at % s.channels, skipped = first % per_target;
    const i64 count = lesser(per_target - skipped, end - at);
    char* to = s.target[first / per_target] + (row * per_target + skipped) * plane;
    for (i64 channel = first; channel < first + count; ++channel, to += plane) {
      const Division from =
          one_source ? Division{0, map.joined_origin(channel)} : map.origin(channel);
      const char* source = s.source[from.quotient] + row * s.source_row_stride[from.quotient];
      std::memcpy(to, source + from.remainder * plane, plane);
    }
    at += count;
  }
}

}  // namespace

void shuffle(const Shuffle& s) {
  if (s.plane <= 8 && s.alignment() == s.plane) {
    parallel_for(s.rows, ceil_div(kShuffleGrain, s.channels * s.plane), [&](i64 begin, i64 end) {
      with_isa([&](auto isa) { shuffle_rows(isa, s, begin, end); });
    });
  } else {
    parallel_for(s.rows * s.channels, ceil_div(kShuffleGrain, s.plane),
                 [&](i64 begin, i64 end) { copy_planes(s, begin, end); });
  }
}

}  // namespace torchops::detail::cpu
