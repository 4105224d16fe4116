// Declares the C library's math functions as libc::<name>, with their vector variants in glibc's
// libmvec. <math.h> would declare those variants only under -ffast-math, and is slow to parse.
#pragma once

#include <features.h>

#include "base.h"
#include "widest_variant.h"

// TORCHOPS_SINCE_<minor> keeps its arguments if glibc is version 2.<minor> or later, and its vector
// variants can be used.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define TORCHOPS_SINCE_22(...) __VA_ARGS__
#else
#define TORCHOPS_SINCE_22(...)
#endif
#if __GLIBC_MINOR__ >= 35
#define TORCHOPS_SINCE_35 TORCHOPS_SINCE_22
#else
#define TORCHOPS_SINCE_35(...)
#endif
#define TORCHOPS_SINCE_0(...)

// `minor` says that glibc has the vector variant from version 2.<minor> on; 0 says that it has
// none.
#define TORCHOPS_ATTRIBUTES(minor) \
  __attribute__((const, nothrow TORCHOPS_SINCE_##minor(, simd("notinbranch"))))
#define TORCHOPS_DECLARE(name, minor, args, of_f32, of_f64)      \
  TORCHOPS_ATTRIBUTES(minor) f32 name of_f32 __asm__(#name "f"); \
  TORCHOPS_ATTRIBUTES(minor) f64 name of_f64 __asm__(#name);     \
  TORCHOPS_SINCE_##minor(TORCHOPS_USE_WIDEST(#name, args))
#define TORCHOPS_UNARY(name, minor) TORCHOPS_DECLARE(name, minor, "v", (f32), (f64))
#define TORCHOPS_BINARY(name, minor) TORCHOPS_DECLARE(name, minor, "vv", (f32, f32), (f64, f64))

namespace torchops::detail::libc {

// clang-format off
TORCHOPS_UNARY(sin, 22)   TORCHOPS_UNARY(cos, 22)   TORCHOPS_UNARY(tan, 35)
TORCHOPS_UNARY(asin, 35)  TORCHOPS_UNARY(acos, 35)  TORCHOPS_UNARY(atan, 35)
TORCHOPS_UNARY(sinh, 35)  TORCHOPS_UNARY(cosh, 35)
TORCHOPS_UNARY(asinh, 35) TORCHOPS_UNARY(acosh, 35) TORCHOPS_UNARY(atanh, 35)
TORCHOPS_UNARY(erf, 35)   TORCHOPS_UNARY(erfc, 35)
TORCHOPS_BINARY(pow, 22)  TORCHOPS_BINARY(hypot, 35) TORCHOPS_BINARY(atan2, 35)
TORCHOPS_BINARY(fmod, 0)
// clang-format on

}  // namespace torchops::detail::libc

#undef TORCHOPS_BINARY
#undef TORCHOPS_UNARY
#undef TORCHOPS_DECLARE
#undef TORCHOPS_ATTRIBUTES
