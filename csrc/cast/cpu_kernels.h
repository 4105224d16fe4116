// The casts on the CPU, compiled once for each instruction set.
#pragma once

#include "../engine/cpu/packs.h"
#include "cast.h"
#include "functors.h"

namespace torchops::detail::cpu {

void cast(ThisIsa, const CastRule& rule, const Loop& loop, u64* first) {
  const auto run_functor = [&](const auto& functor, int cost) {
    run(run_packs<std::decay_t<decltype(functor)>>, &functor, loop, cost);
  };
  if (!first && !rule.has_options())
    return with_pair_cast(rule, [&](auto functor) { run_functor(functor, 1); });
  with_carrier(rule, [&](auto tag) {
    using C = typename decltype(tag)::type;
    if (first) run_functor(FindOverflow<C>(rule, first), 2);
    else run_functor(GeneralCast<C>(rule), rule.stochastic ? 4 : 2);
  });
}

}  // namespace torchops::detail::cpu
