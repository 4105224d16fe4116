// The CPU's elementwise kernel, which runs a functor over whole packs of adjacent elements.
// elementwise.h deals with strides, tails and threads, so that each functor is compiled only once.
#pragma once

#include "../../numeric/pack.h"
#include "../../numeric/stochastic.h"
#include "memory_policy.h"
#include "tuning.h"

namespace torchops::detail::cpu {

inline namespace TORCHOPS_ISA {

// A pack of an elementwise kernel has enough elements to fill a register even with 1-byte types.
constexpr int kPackSize = max_of(kRowPackSize, Isa::bytes);

// Prefetches `Bytes` bytes, starting `Ahead` bytes after `at`.
template <int Bytes, int Ahead>
TORCHOPS_HOST void prefetch(const void* at) {
  for (int line = 0; line < Bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<u64>(at) + Ahead + line));
}

// Prefetches `bytes` bytes at `address` into the L1 cache, or with `Far` only into the L2 cache.
template <bool Far = false>
TORCHOPS_HOST void prefetch_range(u64 address, i64 bytes) {
  for (i64 line = 0; line < bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, Far ? 2 : 3);
}

// The cursor gives a functor pack number `pack` of each operand in `data`.
struct Cursor {
  static constexpr int pack_size = kPackSize;

  char* const* data;
  i64 pack;
  MemoryPolicy policy;

  // Returns a view of the operand's memory, not a copy. Read it before storing to an output, which
  // may be the same memory.
  template <class T, int K>
  TORCHOPS_HOST const Pack<T, pack_size>& load() const {
    const auto* from = reinterpret_cast<const Pack<T, pack_size>*>(data[K]) + pack;
    if (policy.prefetches) prefetch<sizeof(*from), kLoadPrefetchBytes>(from);
    return *from;
  }

  template <int K, class T>
  TORCHOPS_HOST bool load_if_uniform(T&) const {
    return false;
  }

  template <int K>
  TORCHOPS_HOST Pack<u64, pack_size> positions() const {
    if (!policy.counts_positions) return load<u64, K>();
    Pack<u64, pack_size> counted;
    TORCHOPS_STATIC_FOR(e, pack_size) counted[e] = immediate<K>() + pack * pack_size + e;
    return counted;
  }

  template <int K>
  TORCHOPS_HOST u64 immediate() const {
    return reinterpret_cast<u64>(data[K]);
  }

  template <int K, class T>
  TORCHOPS_HOST void store(const Pack<T, pack_size>& values) const {
    using Register = Vec<i64, Isa::bytes>;
    constexpr int step = Isa::bytes / sizeof(T);
    T* to = reinterpret_cast<T*>(data[K]) + pack * pack_size;
    if (policy.non_temporal) {
      TORCHOPS_EACH_REGISTER(e, pack_size, step) {
        const Register value = TORCHOPS_VEC_AT(i64, Isa::bytes, &values[e]);
        Isa::store_non_temporal(reinterpret_cast<Register*>(to + e), value);
      }
    } else {
      if (policy.prefetches) prefetch<sizeof(values), kStorePrefetchBytes>(to);
      TORCHOPS_EACH_REGISTER(e, pack_size, step)
      TORCHOPS_VEC_AT(i64, Isa::bytes, to + e) = TORCHOPS_VEC_AT(i64, Isa::bytes, &values[e]);
    }
  }
};

// This overloads the function in convert.h. Consecutive positions share their high 32 bits unless
// the low ones wrap within the pack, so the hash usually needs only 32-bit SIMD lanes.
template <int K>
TORCHOPS_HOST Pack<u32, kPackSize> random_bits_of(const Cursor& io, u64 key, u64 offset) {
  const u64 first = io.immediate<K>() + io.pack * kPackSize + offset;
  Pack<u32, kPackSize> random;
  if (io.policy.counts_positions && u32(first) <= u32(-kPackSize)) {
    TORCHOPS_STATIC_FOR(e, kPackSize)
      random[e] = random_bits(key, u32(first) + e, u32(first >> 32));
  } else if (io.policy.counts_positions) {
    TORCHOPS_STATIC_FOR(e, kPackSize) random[e] = random_bits(key, first + e);
  } else {
    const auto& listed = io.load<u64, K>();
    TORCHOPS_STATIC_FOR(e, kPackSize) random[e] = random_bits(key, listed[e] + offset);
  }
  return random;
}

template <class F>
void run_packs(const void* functor, char* const* data, i64 packs, MemoryPolicy policy) {
  // The functor and the pointers are copied to locals, which the stores cannot alias, so that they
  // stay in registers.
  const F local = *static_cast<const F*>(functor);
  char* pointers[F::operands];
  for (int k = 0; k < F::operands; ++k) pointers[k] = data[k];
  for (i64 pack = 0; pack < packs; ++pack) local(Cursor{pointers, pack, policy});
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
