// Picks the instruction set and the cache policy for this CPU at run time. A kernel is a template
// that takes `IsaTag<Set>`, and csrc/isa/ compiles it once for each set, with the traits of
// numeric/isa.h.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "tuning.h"

namespace torchops::detail {

namespace isa {
struct portable;
struct avx2;
struct avx512;
}  // namespace isa

namespace cpu {

template <class Set>
struct IsaTag {};

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512"};

// Returns the index in kIsaNames of the widest set that the CPU has and TORCHOPS_CPU allows.
inline int chosen_isa() {
  static const int chosen = [] {
    int widest = 0;
#ifdef __x86_64__
    // Every CPU with AVX2 and FMA also has F16C, which some compilers cannot test for.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      widest = 1 + (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl"));
    }
#endif
    const char* setting = std::getenv("TORCHOPS_CPU");
    const std::string allowed = setting ? setting : "";
    for (int set = 0; set < 3; ++set) {
      if (allowed == kIsaNames[set]) return set < widest ? set : widest;
    }
    if (allowed.empty()) return widest;
    throw std::runtime_error("TORCHOPS_CPU must be 'portable', 'avx2', 'avx512' or unset, got '" +
                             allowed + "'");
  }();
  return chosen;
}

// AMD's L3 cache keeps up with a kernel without software prefetch; see kFastCacheBytes.
inline bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Returns whether a job that reads and writes `bytes` in all is faster without software prefetch.
inline bool fits_fast_cache(i64 bytes) { return bytes < kFastCacheBytes && is_amd(); }

// Returns whether a job that reads and writes `bytes` in all is faster with non-temporal stores.
inline bool wants_non_temporal_stores(i64 bytes) {
  return bytes > kNonTemporalAbove || (bytes >= kFastCacheBytes && is_amd());
}

// Calls `visit(IsaTag<Set>{})` for the chosen instruction set.
template <class Visit>
void with_isa(Visit visit) {
  [[maybe_unused]] const int set = chosen_isa();
#ifdef __x86_64__
  if (set == 2) return visit(IsaTag<isa::avx512>{});
  if (set == 1) return visit(IsaTag<isa::avx2>{});
#endif
  visit(IsaTag<isa::portable>{});
}

}  // namespace cpu
}  // namespace torchops::detail
