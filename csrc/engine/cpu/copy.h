// Copies runs of adjacent bytes. This file is compiled once for each instruction set.
#pragma once

#include <cstring>

#include "packs.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <int Bytes>
TORCHOPS_HOST void move_bytes(char* to, const char* from) {
  if constexpr (Bytes < 16) std::memcpy(to, from, Bytes);
  else TORCHOPS_VEC_AT(u8, Bytes, to) = TORCHOPS_VEC_AT(u8, Bytes, from);
}

// Copies with aligned stores, between an unaligned first and last register that overlap them. For
// runs of a few KiB memcpy is slower: it starts a string instruction, and does not prefetch.
TORCHOPS_HOST void copy_long_run(char* to, const char* from, i64 bytes, bool prefetches) {
  constexpr int step = Isa::bytes;
  move_bytes<step>(to, from);
  i64 at = step - reinterpret_cast<u64>(to) % step;
  for (; at + 64 <= bytes; at += 64) {
    if (prefetches)
      prefetch<64, kLoadPrefetchBytes / 2>(from + at), prefetch<64, kStorePrefetchBytes>(to + at);
    TORCHOPS_EACH_REGISTER(e, 64, step) move_bytes<step>(to + at + e, from + at + e);
  }
  for (; at + step < bytes; at += step) move_bytes<step>(to + at, from + at);
  move_bytes<step>(to + bytes - step, from + bytes - step);
}

// Calls `visit(copy)`, where `copy(to, from)` copies a run of `bytes` bytes, which is at least 1. A
// short run is copied by two overlapping moves. Choosing their width takes longer than making them,
// so it is done once, outside the caller's loop.
template <int Bytes = Isa::bytes, class Visit>
void with_run_copy(i64 bytes, bool prefetches, Visit visit) {
  if constexpr (Bytes == Isa::bytes) {
    if (bytes > 2 * Bytes)
      return visit([=](char* to, const char* from) { copy_long_run(to, from, bytes, prefetches); });
  }
  if constexpr (Bytes > 1) {
    if (bytes < Bytes) return with_run_copy<Bytes / 2>(bytes, prefetches, visit);
  }
  visit([last = bytes - Bytes](char* to, const char* from) {
    move_bytes<Bytes>(to, from);
    move_bytes<Bytes>(to + last, from + last);
  });
}

// Copies `count` runs of `bytes` bytes. The steps are the bytes from one run's start to the next.
inline void copy_runs(char* to, i64 to_step, const char* from, i64 from_step, i64 bytes,
                      i64 count) {
  with_run_copy(bytes, false, [=](auto copy) {
    for (i64 run = 0; run < count; ++run) copy(to + run * to_step, from + run * from_step);
  });
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
