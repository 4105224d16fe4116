// Chooses and runs the kernel for a CPU cast. This file is compiled once for each instruction set.
#pragma once

#include "composed_cast.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The commonest casts with options have a single fused loop; the others use ComposedCast.

// Casts between a 1-byte dtype and a wider float, scaled by a number or by a float32 tensor.
template <class To, class From>
struct ScaledCast {
  bool by_tensor;
  Bounds<f32> bounds;
  Pack<f32, kPackSize> number;

  ScaledCast(const CastRule& rule, const IterSpace& space)
      : by_tensor(rule.scaling == Scaling::tensor),
        bounds(rule.saturate ? Bounds<f32>::of(rule.to) : Bounds<f32>{}),
        number(repeat<kPackSize>(bit_cast<f32>(u32(space.operand[kCastScale].address)))) {}

  // The scale factors are in the cache, so only the input and the output are prefetched.
  template <bool Saturates>
  static void run(const void* functor, char* const* data, i64 packs, MemoryPolicy policy) {
    const ScaledCast& cast = *static_cast<const ScaledCast*>(functor);
    char* const pointers[] = {data[kCastOut], data[kCastIn]};
    const Bounds<f32> bounds = cast.bounds;
    const i64 step = cast.by_tensor;
    const auto* factors =
        step ? reinterpret_cast<const Pack<f32, kPackSize>*>(data[kCastScale]) : &cast.number;
    for (i64 pack = 0; pack < packs; ++pack, factors += step) {
      const Cursor io{pointers, pack, policy};
      const auto given = convert<f32>(io.load<From, kCastIn>());
      Pack<f32, kPackSize> values;
      TORCHOPS_STATIC_FOR(e, kPackSize) {
        const f32 product = given[e] * (*factors)[e];
        values[e] = !is_float<To> ? round_to_even(product)
                    : Saturates   ? bounds.clamp(product)
                                  : product;
      }
      io.store<kCastOut>(convert<To>(values));
    }
  }
};

// Calls `visit(Tag<T>{})` for the T whose dtype is `dtype`, if there is one.
template <class... T, class Visit>
void with_dtype_among(DType dtype, Visit&& visit) {
  ((dtype == Tag<T>::dtype ? visit(Tag<T>{}) : void()), ...);
}

// Runs the cast as a ScaledCast, or returns false if there is none for the rule.
template <class Set>
bool run_scaled(IsaTag<Set> isa, const CastRule& rule, const IterSpace& space) {
  if (rule.scaling == Scaling::none || rule.scale_type != DType::f32 || rule.stochastic)
    return false;
  bool found = false;
  const auto run_for = [&](auto to, auto from) {
    using To = typename decltype(to)::type;
    using Cast = ScaledCast<To, typename decltype(from)::type>;
    const Cast cast(rule, space);
    Kernel kernel = Cast::template run<false>;
    // Conversion to an integer, or to a float without inf, saturates already.
    if constexpr (format<To>().is_float() && format<To>().has_inf()) {
      if (rule.saturate) kernel = Cast::template run<true>;
    }
    run(isa, kernel, &cast, space, 1);
    found = true;
  };
  const auto try_between = [&](DType byte, DType wide, auto visit) {
    with_dtype_among<e4m3fn, e5m2, i8, u8>(byte, [&](auto narrow) {
      with_dtype_among<f32, bf16, f16>(wide, [&](auto other) { visit(narrow, other); });
    });
  };
  try_between(rule.to, rule.from, run_for);
  try_between(rule.from, rule.to, [&](auto from, auto to) { run_for(to, from); });
  return found;
}

// Rounds float32 to bfloat16 stochastically, with no other option.
struct StochasticBfloat16 {
  static constexpr int operands = kCastOperands;

  u64 key;

  TORCHOPS_HOST void operator()(const Cursor& io) const {
    const auto& given = io.load<f32, kCastIn>();
    const auto random = random_bits_of<kCastPosition>(io, key, 0);
    io.store<kCastOut>(round_stochastic_bf16(given, random));
  }
};

// Returns the `cost` for `run`. Copies and integer casts of narrow elements are cheaper than most
// casts.
inline float cost_of_pair(const CastRule& rule) {
  const Format from = format(rule.from), to = format(rule.to);
  const bool moves = rule.from == rule.to || !(from.is_float() || to.is_float());
  return moves ? min_of((from.size + to.size) / 8.0f, 1.0f) : 1;
}

}  // namespace TORCHOPS_ISA

template <class Set>
void cast(IsaTag<Set> isa, const CastRule& rule, const IterSpace& space, u64* first) {
  if (!first && !rule.has_options())
    return run(isa, pair_kernel(rule), &rule, space, cost_of_pair(rule));
  if (!first && run_scaled(isa, rule, space)) return;
  if (!first && rule.stochastic && !rule.saturate && rule.scaling == Scaling::none &&
      rule.from == DType::f32 && rule.to == DType::bf16) {
    const StochasticBfloat16 cast{random_key(rule.seed)};
    return run(isa, run_packs<StochasticBfloat16>, &cast, space, 2);
  }
  const auto run_composed = [&](const auto& options) {
    const ComposedCast composed(rule, options, !first);
    run(isa, ComposedCast::run, &composed, space, rule.stochastic ? 4 : 2);
  };
  with_compute_type(rule, [&](auto tag) {
    using C = typename decltype(tag)::type;
    if (first) run_composed(FindOverflow<C, kInComputeType>(rule, first));
    else run_composed(GeneralCast<C, kInComputeType, kInComputeType>(rule));
  });
}

}  // namespace torchops::detail::cpu
