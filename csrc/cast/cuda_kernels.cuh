// What the files of cast kernels share. They are separate so that they compile side by side.
#pragma once

#include "../engine/cuda/boxes.cuh"
#include "../engine/cuda/launch.h"
#include "cast.h"
#include "functors.h"
#include "specialised_traits.h"

namespace torchops::detail::cuda {

// The built-in kernel for a kernel over a StridedParams.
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

// A cast without options whose iteration space is flat.
void pair_cast(const CastRule& rule, const IterSpace& space, Stream stream);

// Each starts a launch of a sized cast or a copy on a specialised kernel, if there is one for it.
bool launch_specialised_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                             const IterSpace& space, Stream stream);
bool launch_stochastic_cast(const CastRule& rule, const ElementwiseLaunch& launch,
                            const IterSpace& space, Stream stream);

// Starts a cast that stepped.h plans; false for any other.
bool launch_stepped_cast(const CastRule& rule, const IterSpace& space, Stream stream);

// Starts any launch of boxes.
void launch_boxed_cast(const CastRule& rule, const ElementwiseLaunch& launch, Stream stream);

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

// Calls `visit` with the functor for any sizes.
template <class Visit>
void with_any_size_cast(const CastRule& rule, Visit&& visit) {
  with_compute_type(rule,
                    [&](auto tag) { visit(GeneralCast<typename decltype(tag)::type>(rule)); });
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
  if (has_sized_functor(rule)) with_sized_cast<false>(rule, visit);
  else if (rule.is_copy()) with_copy(rule, visit);
  else with_any_size_cast(rule, visit);
}

}  // namespace torchops::detail::cuda
