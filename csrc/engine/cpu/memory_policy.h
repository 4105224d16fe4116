// How an elementwise CPU kernel reaches its operands.
#pragma once

namespace torchops::detail::cpu {

// One byte. Three would be stored one by one and loaded together, which stalls each call.
struct MemoryPolicy {
  bool prefetches : 1;
  bool non_temporal : 1;  // stores bypass the cache; the outputs are then aligned to a register
  bool counts_positions
      : 1;  // in place of a list of positions, the pointer holds the first of a run
};

}  // namespace torchops::detail::cpu
