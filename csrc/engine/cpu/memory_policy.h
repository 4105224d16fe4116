// The run-time flags that say how an elementwise CPU kernel accesses its operands.
#pragma once

namespace torchops::detail::cpu {

// The flags are bit-fields of one byte. Three bytes would be stored one by one and loaded together,
// which defeats store forwarding and stalls each call.
struct MemoryPolicy {
  bool prefetches : 1;
  // Stores bypass the cache. The outputs must then be aligned to a register.
  bool non_temporal : 1;
  // Positions are consecutive: their operand's pointer is the first one, not the address of a list.
  bool counts_positions : 1;
};

}  // namespace torchops::detail::cpu
