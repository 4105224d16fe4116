// Copies a run of bytes. It is compiled once for each instruction set.
#pragma once

#include <cstring>

#include "packs.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The first and the last register overlap the aligned ones between them. For runs of a few KiB,
// memcpy would be slower: it starts a string instruction, and asks for no memory ahead.
template <int Bytes = Isa::bytes>
TORCHOPS_HOST void copy_run(char* to, const char* from, i64 bytes, bool prefetches) {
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
    copy_run<Bytes / 2>(to, from, bytes, false);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
