// What the files of cast kernels share. They are separate so that they compile side by side.
#pragma once

#include "../engine/cuda/boxes.cuh"
#include "../engine/cuda/launch.h"
#include "cast.h"
#include "functors.h"
#include "lean_hints.h"

namespace torchops::detail::cuda {

// The built-in kernel for a walk over a nest.
template <Walk Walk, class Hints, class F>
void start_walk(const F& functor, const Launch& launch, cudaStream_t stream) {
  NestOf<F, Hints> nest;
  launch.write_nest(&nest, F::operands, Hints::max_rank);
  const auto start_with = [&](auto* kernel) {
    start(kernel, launch.blocks, launch.shared_bytes, stream, {&functor, &nest, launch.staging()});
  };
  if constexpr (Walk == Walk::strided) start_with(strided_kernel<F, Hints>);
  else if constexpr (Walk == Walk::tiled) start_with(tiled_kernel<F, Hints>);
  else start_with(boxed_kernel<F, Hints>);
}

// A cast without options whose loop is flat.
void pair_cast(const CastRule& rule, const Loop& loop, Stream stream);

// Each starts a launch of a sized cast or a copy on a leaner kernel, if there is one for it.
bool start_lean_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream);
bool start_noisy_cast(const CastRule& rule, const Launch& launch, const Loop& loop, Stream stream);

// Starts a cast that stepped.h plans; false for any other.
bool start_stepped_cast(const CastRule& rule, const Loop& loop, Stream stream);

// Starts any launch of boxes.
void start_boxed_cast(const CastRule& rule, const Launch& launch, Stream stream);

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

template <class Visit>
void with_copy(const CastRule& rule, Visit&& visit) {
  with_size(format(rule.from).size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    visit(PairCast<T, T>{});
  });
}

// Calls `visit` with the fastest functor that serves the rule in any layout.
template <class Visit>
void with_general_cast(const CastRule& rule, Visit&& visit) {
  if (is_sized(rule)) with_sized_cast<false>(rule, visit);
  else if (rule.is_copy()) with_copy(rule, visit);
  else with_any_size_cast(rule, visit);
}

}  // namespace torchops::detail::cuda
