// What the files of cast kernels share. They are separate so that they compile side by side.
#pragma once

#include "../engine/cuda/launch.h"
#include "../engine/cuda/walks.cuh"
#include "cast.h"
#include "functors.h"

namespace torchops::detail::cuda {

// A cast without options whose loop is flat.
void pair_cast(const CastRule& rule, const Loop& loop, Stream stream);

// Starts a launch of a sized cast on a leaner kernel, if there is one for it.
bool start_lean_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream);

// Whether the rule has functors for its two element sizes.
inline bool is_sized(const CastRule& rule) {
  const DType scale = rule.scale_type;
  const bool common_scale = scale == DType::f32 || scale == DType::f16 || scale == DType::bf16;
  return rule.carrier_type() == DType::f32 && common_scale && !rule.is_copy();
}

template <bool Lean, class Visit>
void with_sized_cast(const CastRule& rule, Visit&& visit) {
  with_size(format(rule.from).size, [&](auto from) {
    with_size(format(rule.to).size, [&](auto to) {
      constexpr int In = sizeof(typename decltype(from)::type);
      constexpr int Out = sizeof(typename decltype(to)::type);
      if constexpr (In < 8 && Out < 8) visit(GeneralCast<f32, In, Out, Lean>(rule));
    });
  });
}

// Calls `visit` with the functor for any sizes.
template <class Visit>
void with_any_size_cast(const CastRule& rule, Visit&& visit) {
  with_carrier(rule, [&](auto tag) { visit(GeneralCast<typename decltype(tag)::type>(rule)); });
}

// Calls `visit` with the fastest functor that serves the rule in any layout.
template <class Visit>
void with_general_cast(const CastRule& rule, Visit&& visit) {
  if (is_sized(rule)) return with_sized_cast<false>(rule, visit);
  if (!rule.is_copy()) return with_any_size_cast(rule, visit);
  with_size(format(rule.from).size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    visit(PairCast<T, T>{});
  });
}

}  // namespace torchops::detail::cuda
