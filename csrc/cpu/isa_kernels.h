// The body of portable.cpp and avx2.cpp.
#pragma once

#include "../cast_functors.h"
#include "engine.h"
#include "interleave.h"
#include "isa.h"

namespace torchops::detail::cpu {
namespace {

template <class F>
void run_functor(const F& functor, const Loop& loop, int cost) {
  run(run_packs<F>, &functor, loop, cost);
}

void cast_kernel(const CastRule& rule, const Loop& loop) {
  if (rule.is_plain()) {
    return with_plain_cast(rule, [&](auto functor) { run_functor(functor, loop, 1); });
  }
  with_carrier(rule, [&](auto tag) {
    run_functor(GeneralCast<typename decltype(tag)::type>(rule), loop, rule.stochastic ? 4 : 2);
  });
}

void find_overflow_kernel(const CastRule& rule, const Loop& loop, u64* first) {
  with_carrier(rule, [&](auto tag) {
    run_functor(FindOverflow<typename decltype(tag)::type>(rule, first), loop, 2);
  });
}

}  // namespace
}  // namespace torchops::detail::cpu
