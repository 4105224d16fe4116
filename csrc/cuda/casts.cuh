// What the files of cast kernels share. They are separate so that they compile side by side.
#pragma once

#include "../cast_functors.h"
#include "../engine.cuh"
#include "../kernels.h"
#include "run.h"

namespace torchops::detail::cuda {

// A cast without options whose loop is flat.
void plain_cast(const CastRule& rule, const Loop& loop, Stream stream);

// Calls `visit` with the functor for any sizes.
template <class Visit>
void with_any_size_cast(const CastRule& rule, Visit&& visit) {
  with_carrier(rule, [&](auto tag) { visit(GeneralCast<typename decltype(tag)::type>(rule)); });
}

// Calls `visit` with the fastest functor that serves the rule in any layout.
template <class Visit>
void with_general_cast(const CastRule& rule, Visit&& visit) {
  const int in = format(rule.from).size, out = format(rule.to).size;
  if (rule.is_plain() && rule.from == rule.to) {
    return with_size(in, [&](auto tag) {
      using T = typename decltype(tag)::type;
      visit(PlainCast<T, T>{});
    });
  }
  const DType scale = rule.scale_type;
  const bool common_scale = scale == DType::f32 || scale == DType::f16 || scale == DType::bf16;
  if (rule.carrier_type() != DType::f32 || !common_scale) return with_any_size_cast(rule, visit);
  with_size(in, [&](auto from) {
    with_size(out, [&](auto to) {
      constexpr int In = sizeof(typename decltype(from)::type),
                    Out = sizeof(typename decltype(to)::type);
      if constexpr (In < 8 && Out < 8) visit(GeneralCast<f32, In, Out>(rule));
    });
  });
}

}  // namespace torchops::detail::cuda
