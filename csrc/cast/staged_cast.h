// Any cast on the CPU, from the kernels of the plain pairs.
#pragma once

#include "../engine/cpu/packs.h"
#include "cast.h"
#include "functors.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// Most pairs are so quick that testing the traffic for each pack would show.
template <class F>
void run_pair(const void* functor, char* const* data, i64 packs, Traffic traffic) {
  if (traffic.prefetches || traffic.streams) return run_packs<F>(functor, data, packs, traffic);
  char* const pointers[] = {data[kCastOut], data[kCastIn]};
  for (i64 pack = 0; pack < packs; ++pack) F{}(Cursor{pointers, pack, {}});
}

inline Kernel pair_kernel(const CastRule& rule) {
  Kernel kernel = nullptr;
  with_pair_cast(rule, [&](auto functor) { kernel = run_pair<decltype(functor)>; });
  return kernel;
}

// A cast with options takes a few packs at a time through three loops: to the carrier, the options,
// and to the target. The first and the last are the kernels of plain casts.
class StagedCast {
 public:
  // `options` is a functor whose operands are all of the carrier type.
  template <class Options>
  StagedCast(const CastRule& rule, const Options& options, bool writes)
      : options_(&options), apply_(run_packs<Options>), has_positions_(rule.stochastic || !writes) {
    const DType carrier = rule.carrier_type();
    const auto stage = [&](DType stored, bool is_input) {
      const CastRule plain = is_input ? CastRule{stored, carrier} : CastRule{carrier, stored};
      return Stage{stored == carrier ? nullptr : pair_kernel(plain), format(stored).size};
    };
    stages_[kCastIn] = stage(rule.from, true);
    if (writes) stages_[kCastOut] = stage(rule.to, false);
    if (rule.scaling == Scaling::tensor) stages_[kCastScale] = stage(rule.scale_type, true);
  }

  static void run(const void* functor, char* const* data, i64 packs, Traffic traffic) {
    const StagedCast& cast = *static_cast<const StagedCast*>(functor);
    const Stage* stage = cast.stages_;
    alignas(64) char buffer[kCastPosition][kStagedPacks * kLanes * sizeof(u64)];
    const int position_size = !cast.has_positions_ ? 0 : traffic.counts ? 1 : sizeof(u64);
    const Traffic inward{traffic.prefetches};
    Traffic middle{traffic.prefetches && !(stage[kCastIn].kernel && stage[kCastOut].kernel),
                   traffic.streams && !stage[kCastOut].kernel, traffic.counts};
    for (i64 done = 0; done < packs; done += kStagedPacks) {
      const i64 count = lesser(kStagedPacks, packs - done);
      const auto place = [&](int k, int size) {
        return reinterpret_cast<char*>(reinterpret_cast<u64>(data[k]) + done * kLanes * size);
      };
      char* carried[kCastOperands];
      for (const int k : {kCastOut, kCastIn, kCastScale})
        carried[k] = stage[k].kernel ? buffer[k] : place(k, stage[k].size);
      carried[kCastPosition] = place(kCastPosition, position_size);
      for (const int k : {kCastIn, kCastScale}) {
        char* const pair[] = {buffer[k], place(k, stage[k].size)};
        if (stage[k].kernel) stage[k].kernel(functor, pair, count, inward);
      }
      cast.apply_(cast.options_, carried, count, middle);
      char* const pair[] = {place(kCastOut, stage[kCastOut].size), buffer[kCastOut]};
      if (stage[kCastOut].kernel) stage[kCastOut].kernel(functor, pair, count, traffic);
    }
  }

 private:
  // Between an operand and the carrier. It has no kernel if that is the operand's own type.
  struct Stage {
    Kernel kernel = nullptr;
    int size = 0;
  };

  const void* options_;
  Kernel apply_;
  bool has_positions_;
  Stage stages_[kCastPosition];
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
