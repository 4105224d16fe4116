// Composes any CPU cast from the kernels that convert one dtype to another without options.
#pragma once

#include "../engine/cpu/packs.h"
#include "cast.h"
#include "functors.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// This is `run_packs` with a second loop for the default policy. Most pairs convert so fast that
// testing the policy for each pack would show in the time.
template <class F>
void run_pair(const void* functor, char* const* data, i64 packs, MemoryPolicy policy) {
  if (policy.prefetches || policy.non_temporal) return run_packs<F>(functor, data, packs, policy);
  char* const pointers[] = {data[kCastOut], data[kCastIn]};
  for (i64 pack = 0; pack < packs; ++pack) F{}(Cursor{pointers, pack, {}});
}

inline Kernel pair_kernel(const CastRule& rule) {
  Kernel kernel = nullptr;
  with_pair_cast(rule, [&](auto functor) { kernel = run_pair<decltype(functor)>; });
  return kernel;
}

// A cast with options takes a few packs at a time through three loops: it converts to the compute
// type, applies the options, and converts to the target. The first and the last loop are the
// kernels of casts without options.
class ComposedCast {
 public:
  // `options` is a functor whose operands are all of the compute type. `writes` is false for the
  // search for overflow, which has no output.
  template <class Options>
  ComposedCast(const CastRule& rule, const Options& options, bool writes)
      : options_(&options), apply_(run_packs<Options>), has_positions_(rule.stochastic || !writes) {
    const DType compute = rule.compute_type();
    const auto conversion = [&](DType stored, bool is_input) {
      const CastRule plain = is_input ? CastRule{stored, compute} : CastRule{compute, stored};
      return Conversion{stored == compute ? nullptr : pair_kernel(plain), format(stored).size};
    };
    conversions_[kCastIn] = conversion(rule.from, true);
    if (writes) conversions_[kCastOut] = conversion(rule.to, false);
    if (rule.scaling == Scaling::tensor)
      conversions_[kCastScale] = conversion(rule.scale_type, true);
  }

  static void run(const void* functor, char* const* data, i64 packs, MemoryPolicy policy) {
    const ComposedCast& cast = *static_cast<const ComposedCast*>(functor);
    const Conversion* conversion = cast.conversions_;
    alignas(64) char buffer[kCastPosition][kComposedCastPacks * kPackSize * sizeof(u64)];
    const int position_size = !cast.has_positions_ ? 0 : policy.counts_positions ? 1 : sizeof(u64);
    // The options' loop prefetches, or stores non-temporally, only if it accesses the input or the
    // output itself rather than a buffer.
    const MemoryPolicy inward{policy.prefetches};
    MemoryPolicy middle{
        policy.prefetches && !(conversion[kCastIn].kernel && conversion[kCastOut].kernel),
        policy.non_temporal && !conversion[kCastOut].kernel, policy.counts_positions};
    for (i64 done = 0; done < packs; done += kComposedCastPacks) {
      const i64 count = min_of(kComposedCastPacks, packs - done);
      const auto address_of = [&](int k, int size) {
        return reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + done * kPackSize * size);
      };
      char* operands[kCastOperands];
      for (const int k : {kCastOut, kCastIn, kCastScale})
        operands[k] = conversion[k].kernel ? buffer[k] : address_of(k, conversion[k].size);
      operands[kCastPosition] = address_of(kCastPosition, position_size);
      for (const int k : {kCastIn, kCastScale}) {
        char* const pair[] = {buffer[k], address_of(k, conversion[k].size)};
        if (conversion[k].kernel) conversion[k].kernel(functor, pair, count, inward);
      }
      cast.apply_(cast.options_, operands, count, middle);
      char* const pair[] = {address_of(kCastOut, conversion[kCastOut].size), buffer[kCastOut]};
      if (conversion[kCastOut].kernel) conversion[kCastOut].kernel(functor, pair, count, policy);
    }
  }

 private:
  // Converts between an operand's dtype and the compute type. `kernel` is null if they are the
  // same.
  struct Conversion {
    Kernel kernel = nullptr;
    int size = 0;
  };

  const void* options_;
  Kernel apply_;
  bool has_positions_;
  Conversion conversions_[kCastPosition];
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
