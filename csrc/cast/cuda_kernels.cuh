// Declares what the .cu files of the GPU casts share. They are separate files so that they compile
// in parallel.
#pragma once

#include "../engine/cuda/boxes.cuh"
#include "../engine/cuda/launch.h"
#include "cast.h"
#include "functors.h"
#include "specialised_traits.h"

namespace torchops::detail::cuda {

// Launches the strided, tiled or boxed kernel for a built-in functor.
template <Strategy S, class Traits, class F>
void launch_elementwise(const F& functor, const ElementwiseLaunch& launch, cudaStream_t stream) {
  StridedParamsOf<F, Traits> strided;
  launch.write_strided_params(&strided, F::operands, Traits::max_rank);
  const auto launch_with = [&](auto* kernel) {
    launch_kernel(kernel, launch.blocks, launch.shared_bytes, stream,
                  {&functor, &strided, launch.staging()});
  };
  if constexpr (S == Strategy::strided) launch_with(strided_kernel<F, Traits>);
  else if constexpr (S == Strategy::tiled) launch_with(tiled_kernel<F, Traits>);
  else launch_with(boxed_kernel<F, Traits>);
}

// Launches a cast without options whose iteration space is flat.
void pair_cast(const CastRule& rule, const IterSpace& space, Stream stream);

// Each of these launches a specialised kernel, or returns false if none fits the launch. The rule
// must be a copy or satisfy `has_sized_functor`.
bool launch_specialised_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                             const IterSpace& space, Stream stream);
bool launch_stochastic_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                            const IterSpace& space, Stream stream);

// Launches a cast that stepped.h plans, or returns false for any other.
bool launch_stepped_cast(const CastRule& rule, const IterSpace& space, Stream stream);

// Launches any cast whose strategy is boxed.
void launch_boxed_cast(const CastRule& rule, const ElementwiseLaunch& launch, Stream stream);

// Calls `visit` with the functor whose element sizes are the rule's, as compile-time constants.
template <bool Specialised, class Visit>
void with_sized_cast(const CastRule& rule, Visit&& visit) {
  with_size(format(rule.from).size, [&](auto from) {
    with_size(format(rule.to).size, [&](auto to) {
      constexpr int In = sizeof(typename decltype(from)::type);
      constexpr int Out = sizeof(typename decltype(to)::type);
      if constexpr (In < 8 && Out < 8) visit(GeneralCast<f32, In, Out, Specialised>(rule));
    });
  });
}

// Calls `visit` with the functor that reads the element sizes at run time.
template <class Visit>
void with_any_size_cast(const CastRule& rule, Visit&& visit) {
  with_compute_type(rule,
                    [&](auto tag) { visit(GeneralCast<typename decltype(tag)::type>(rule)); });
}

// Calls `visit` with a functor that copies the bits of the rule's elements.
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
  if (has_sized_functor(rule)) with_sized_cast<false>(rule, visit);
  else if (rule.is_copy()) with_copy(rule, visit);
  else with_any_size_cast(rule, visit);
}

}  // namespace torchops::detail::cuda
