// The vector extension types of g++ and clang, for any width. With a few lines of assembly they
// replace <immintrin.h>, which would double the time to compile a user's function.
#pragma once

#include "../base.h"

namespace torchops::detail {

// These are typedefs because clang drops the attributes in a `using` alias. g++ drops them in
// `auto`.
template <class T, int Bytes>
struct VectorOf {
  typedef T InRegister __attribute__((vector_size(Bytes)));
  typedef T InMemory __attribute__((vector_size(Bytes), aligned(1), may_alias));
};

template <class T, int Bytes>
using Vec = typename VectorOf<T, Bytes>::InRegister;

// This is the vector at an address of any alignment, as an lvalue.
#define TORCHOPS_VEC_AT(T, Bytes, address) \
  (*(typename ::torchops::detail::VectorOf<T, (Bytes)>::InMemory*)(address))

// Loops `e` over [0, N), in steps of the L elements that a register holds.
#ifdef __CUDACC__
#define TORCHOPS_EACH_REGISTER(e, N, L) for (int e = 0; e < (N); e += (L))
#else
#define TORCHOPS_EACH_REGISTER(e, N, L) _Pragma("GCC unroll 16") for (int e = 0; e < (N); e += (L))
#endif

}  // namespace torchops::detail
