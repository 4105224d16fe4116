// How an elementwise CPU kernel treats the caches.
#pragma once

namespace torchops::detail::cpu {

struct Traffic {
  bool prefetches = false;
  bool streams = false;  // stores bypass the cache; the outputs are then 32-byte aligned
};

}  // namespace torchops::detail::cpu
