// Fixed-width types, function attributes and the few type traits that the kernels need. NVRTC has
// no standard library, so no header that it compiles may include a standard one.
#pragma once

#define TORCHOPS_HOST inline __attribute__((always_inline))
#ifdef __CUDACC__
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#define TORCHOPS_DEVICE __device__ __forceinline__
#else
#define TORCHOPS_INLINE TORCHOPS_HOST
#endif

// TORCHOPS_ARCH is the compute capability times 100 in device code, and 0 in host code.
#ifdef __CUDA_ARCH__
#define TORCHOPS_ARCH __CUDA_ARCH__
#define TORCHOPS_UNROLL _Pragma("unroll")
#define TORCHOPS_PRAGMA(text) _Pragma(#text)
#define TORCHOPS_UNROLL_BY(count) TORCHOPS_PRAGMA(unroll count)
#else
#define TORCHOPS_ARCH 0
#define TORCHOPS_UNROLL
#define TORCHOPS_UNROLL_BY(count)
#endif

// Code that differs by CPU instruction set lives in a namespace named for that set; otherwise the
// linker could keep the AVX2 copy of an inline function for the portable path.
#ifndef TORCHOPS_ISA
#define TORCHOPS_ISA portable
#endif

struct CUstream_st;

namespace torchops::detail {

namespace cuda {
using Stream = CUstream_st*;
}

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool First, class A, class B>
struct ConditionalOf {
  using type = A;
};
template <class A, class B>
struct ConditionalOf<false, A, B> {
  using type = B;
};
template <bool First, class A, class B>
using Conditional = typename ConditionalOf<First, A, B>::type;

template <int Bytes>
using Unsigned =
    Conditional<Bytes == 1, u8, Conditional<Bytes == 2, u16, Conditional<Bytes == 4, u32, u64>>>;

template <class To, class From>
TORCHOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
#endif
  return to;
}

// min_of and max_of return `b` if either argument is NaN, as x86's minps and maxps do.
template <class T>
TORCHOPS_INLINE constexpr T min_of(T a, T b) {
  return a < b ? a : b;
}
template <class T>
TORCHOPS_INLINE constexpr T max_of(T a, T b) {
  return a > b ? a : b;
}

template <class T>
TORCHOPS_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
TORCHOPS_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace torchops::detail
