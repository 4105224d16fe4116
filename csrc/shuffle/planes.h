// Shuffles channels that are runs of bytes, as in NCHW. It is compiled once for each instruction
// set.
#pragma once

#include <cstring>

#include "../engine/cpu/packs.h"
#include "shuffle.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The first and the last register overlap the aligned ones between them. For planes of a few KiB,
// memcpy would be slower: it starts a string instruction, and asks for no memory ahead.
template <int Bytes = Isa::bytes>
TORCHOPS_HOST void copy_plane(char* to, const char* from, i64 bytes, bool prefetches) {
  if (bytes >= Bytes) {
    const auto move = [&](i64 at) __attribute__((always_inline)) {
      TORCHOPS_VEC_AT(u8, Bytes, to + at) = TORCHOPS_VEC_AT(u8, Bytes, from + at);
    };
    move(0);
    i64 at = Bytes - reinterpret_cast<u64>(to) % Bytes;
    for (; at + 64 <= bytes; at += 64) {
      if (prefetches) prefetch<64, kLoadAhead / 2>(from + at), prefetch<64, kStoreAhead>(to + at);
      TORCHOPS_EACH_REGISTER(e, 64, Bytes) move(at + e);
    }
    for (; at + Bytes < bytes; at += Bytes) move(at);
    move(bytes - Bytes);
  } else if constexpr (Bytes > 16) {
    copy_plane<Bytes / 2>(to, from, bytes, false);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace TORCHOPS_ISA

template <class Set>
void copy_planes(On<Set>, const Shuffle& s, i64 begin, i64 end) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets, plane = s.plane;
  const bool one_source = s.sources == 1, prefetches = (end - begin) * plane >= kPrefetchFrom;
  for (i64 at = begin; at < end;) {
    // The planes that lie together in one row of one target.
    const i64 row = at / s.channels, first = at % s.channels, skipped = first % per_target;
    const i64 count = lesser(per_target - skipped, end - at);
    char* to = s.target[first / per_target] + (row * per_target + skipped) * plane;
    for (i64 channel = first; channel < first + count; ++channel, to += plane) {
      const Division from =
          one_source ? Division{0, map.joined_origin(channel)} : map.origin(channel);
      const char* source = s.source[from.quotient] + row * s.source_row_stride[from.quotient];
      copy_plane(to, source + from.remainder * plane, plane, prefetches);
    }
    at += count;
  }
}

}  // namespace torchops::detail::cpu
