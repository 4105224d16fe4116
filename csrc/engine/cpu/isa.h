// The instruction sets. A kernel is declared as an overload for each, and its body is compiled once
// for each, where `ThisIsa` names the set; `with_isa` then picks one for this processor.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "../../numeric/base.h"

// Code between these is compiled for AVX2. Include everything that other files share before it.
#ifdef __clang__
#define TORCHOPS_BEGIN_AVX2 \
  _Pragma("clang attribute push(__attribute__((target(\"avx2,f16c,fma\"))), apply_to = function)")
#define TORCHOPS_END_AVX2 _Pragma("clang attribute pop")
#else
#define TORCHOPS_BEGIN_AVX2 _Pragma("GCC target(\"avx2,f16c,fma\")")
#define TORCHOPS_END_AVX2
#endif

namespace torchops::detail::cpu {

struct Portable {
  static constexpr const char* name = "portable";
};
struct Avx2 {
  static constexpr const char* name = "avx2";
};

#ifdef TORCHOPS_AVX2
using ThisIsa = Avx2;
#else
using ThisIsa = Portable;
#endif

template <class Visit>
auto with_isa(Visit visit) {
  [[maybe_unused]] static const bool may_choose = [] {
    const char* setting = std::getenv("TORCHOPS_CPU");
    const std::string wanted = setting ? setting : "";
    if (wanted.empty() || wanted == Portable::name) return wanted.empty();
    throw std::invalid_argument("TORCHOPS_CPU must be 'portable' or unset, got '" + wanted + "'");
  }();
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which some compilers cannot ask about.
  if (may_choose && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return visit(Avx2{});
#endif
  return visit(Portable{});
}

}  // namespace torchops::detail::cpu
