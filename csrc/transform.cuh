// torchops::transform: std::transform on the CPU or a CUDA stream. Header-only, C++17, no torch.
//
//   torchops::transform(torchops::Cuda{stream}, x, x + n, y, Twice{});
//
// Any random-access iterators work. Pointers to small trivial types take the vectorised engine.
// `op` must not depend on the order of its calls. `result` may equal an input, but not overlap it
// otherwise. The Cuda place needs nvcc, and throws std::runtime_error if the launch fails.
// Everything in torchops::detail is private.
#pragma once

#include "numeric/base.h"

#ifndef __CUDACC_RTC__
#include <algorithm>
#include <functional>
#include <type_traits>
#include <utility>

#include "engine/cpu/packs.h"
#include "engine/cuda/tuning.h"
#ifdef __CUDACC__
#include "engine/cuda/elementwise.cuh"
#include "engine/cuda/launch.h"
#endif
#endif

namespace torchops {

// This place runs the transform on the calling thread.
struct Cpu {};

// This place runs the transform on a stream of the current device. The call does not wait for it.
struct Cuda {
  CUstream_st* stream = nullptr;
};

#ifdef __CUDACC__
namespace detail {

// This is the body of the plain CUDA kernel, which has one thread for each element.
template <class Op, class Out, class... In>
TORCHOPS_DEVICE void transform_element(i64 count, Op op, Out result, In... first) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) result[i] = op(first[i]...);
}

}  // namespace detail
#endif

#ifndef __CUDACC_RTC__
namespace detail {

template <class Op, class Out, class... In>
void plain_transform(Cpu, i64 count, Op op, Out result, In... first) {
  for (i64 i = 0; i < count; ++i) result[i] = op(first[i]...);
}

// The engine takes only pointers to trivial types that it can load as naturally aligned words.
template <class Iterator>
constexpr bool is_packable = false;
template <class T>
constexpr bool is_packable<T*> =
    std::is_trivial_v<T> && !std::is_volatile_v<T> && sizeof(T) <= 8 && alignof(T) == sizeof(T);

// This turns off nvcc's check of execution spaces, so that `op` and the cursor need only be
// callable on the side, host or device, that uses them.
#ifdef __CUDACC__
#define TORCHOPS_EITHER_PLACE _Pragma("nv_exec_check_disable")
#else
#define TORCHOPS_EITHER_PLACE
#endif

// Wraps `op` as a functor for the engine. Operand 0 is the result.
template <class Op, class Out, class... In>
struct Elementwise {
  static constexpr int operands = 1 + sizeof...(In), outputs = 1;
  static constexpr int gpu_pack_size = cuda::kPackBytes / std::max({sizeof(Out), sizeof(In)...});

  Op op;

  template <class IO>
  TORCHOPS_INLINE void operator()(const IO& io) const {
    load(io, std::index_sequence_for<In...>{});
  }

 private:
  TORCHOPS_EITHER_PLACE
  template <class IO, std::size_t... K>
  TORCHOPS_INLINE void load(const IO& io, std::index_sequence<K...>) const {
    apply(io, io.template load<In, K + 1>()...);
  }

  TORCHOPS_EITHER_PLACE
  template <class IO, class... Packs>
  TORCHOPS_INLINE void apply(const IO& io, const Packs&... inputs) const {
    Op callable = op;
    Pack<Out, IO::pack_size> results;
    TORCHOPS_STATIC_FOR(e, IO::pack_size) results[e] = callable(inputs[e]...);
    io.template store<0>(results);
  }
};

template <class Op, class Out, class... In>
void packed_transform(Cpu place, i64 count, Op op, Out* result, const In*... first) {
  const Elementwise<std::reference_wrapper<Op>, Out, In...> functor{op};
  char* const data[] = {reinterpret_cast<char*>(result),
                        reinterpret_cast<char*>(const_cast<In*>(first))...};
  const i64 packs = count / cpu::kPackSize, done = packs * cpu::kPackSize;
  cpu::run_packs<decltype(functor)>(&functor, data, packs,
                                    {count >= cpu::kPrefetchFrom, false, false});
  plain_transform(place, count - done, functor.op, result + done, (first + done)...);
}

#ifdef __CUDACC__
template <class Op, class Out, class... In>
TORCHOPS_KERNEL plain_kernel(i64 count, Op op, Out result, In... first) {
  transform_element(count, op, result, first...);
}

template <class Op, class Out, class... In>
void plain_transform(Cuda place, i64 count, Op op, Out result, In... first) {
  plain_kernel<<<ceil_div<i64>(count, cuda::kThreads), cuda::kThreads, 0, place.stream>>>(
      count, op, result, first...);
  cuda::check_launch(cudaGetLastError());
}

template <class Op, class Out, class... In>
void packed_transform(Cuda place, i64 count, Op op, Out* result, const In*... first) {
  using F = Elementwise<Op, Out, In...>;
  cuda::FlatParams<F::operands> flat{0, 0, 0, {u64(result), u64(first)...}};
  const u32 blocks = cuda::plan_flat(flat, count, sizeof(Out), F::gpu_pack_size);
  cuda::flat_kernel<<<blocks, cuda::kThreads, 0, place.stream>>>(F{op}, flat);
  cuda::check_launch(cudaGetLastError());
}
#endif

template <class Place, class Op, class Out, class... In>
Out run_transform(Place place, i64 count, Op op, Out result, In... first) {
#ifndef __CUDACC__
  static_assert(!std::is_same_v<Place, Cuda>, "compile with nvcc to use torchops::Cuda");
#endif
  if (count <= 0) return result;
  if constexpr (is_packable<Out> && (is_packable<In> && ...)) {
    packed_transform(place, count, op, result, first...);
  } else {
    plain_transform(place, count, op, result, first...);
  }
  return result + count;
}

}  // namespace detail

// Sets result[i] = op(first[i]), and returns the end of the result.
template <class Place, class In, class Out, class Op>
Out transform(Place place, In first, In last, Out result, Op op) {
  return detail::run_transform(place, last - first, op, result, first);
}

// Sets result[i] = op(first1[i], first2[i]), and returns the end of the result.
template <class Place, class In1, class In2, class Out, class Op>
Out transform(Place place, In1 first1, In1 last1, In2 first2, Out result, Op op) {
  return detail::run_transform(place, last1 - first1, op, result, first1, first2);
}
#endif

}  // namespace torchops
