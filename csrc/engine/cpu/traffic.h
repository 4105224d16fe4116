// How an elementwise CPU kernel reaches its operands.
#pragma once

namespace torchops::detail::cpu {

struct Traffic {
  bool prefetches = false;
  bool streams = false;  // stores bypass the cache; the outputs are then aligned to a register
  bool counts = false;   // in place of a list of positions, the pointer holds the first of a run
};

}  // namespace torchops::detail::cpu
