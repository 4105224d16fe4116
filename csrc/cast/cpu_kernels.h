// The casts on the CPU, compiled once for each instruction set.
#pragma once

#include "staged_cast.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

// The commonest casts with options have a loop of their own.

// Between a byte and a wider float, by a number or a float32 tensor.
template <class To, class From>
struct ScaledCast {
  bool by_tensor;
  Bounds<f32> bounds;
  Pack<f32, kLanes> number;

  ScaledCast(const CastRule& rule, const Loop& loop)
      : by_tensor(rule.scaling == Scaling::tensor),
        bounds(rule.saturate ? Bounds<f32>::of(rule.to) : Bounds<f32>{}),
        number(repeat<kLanes>(bit_cast<f32>(u32(loop.operand[kCastScale].address)))) {}

  // The factors are in the cache, so only the other two operands are asked for ahead.
  template <bool Saturates>
  static void run(const void* functor, char* const* data, i64 packs, Traffic traffic) {
    const ScaledCast& cast = *static_cast<const ScaledCast*>(functor);
    char* const pointers[] = {data[kCastOut], data[kCastIn]};
    const Bounds<f32> bounds = cast.bounds;
    const i64 step = cast.by_tensor;
    const auto* factors =
        step ? reinterpret_cast<const Pack<f32, kLanes>*>(data[kCastScale]) : &cast.number;
    for (i64 pack = 0; pack < packs; ++pack, factors += step) {
      const Cursor io{pointers, pack, traffic};
      const auto given = convert<f32>(io.load<From, kCastIn>());
      Pack<f32, kLanes> values;
      TORCHOPS_EACH_LANE(e, kLanes) {
        const f32 product = given[e] * (*factors)[e];
        values[e] = !is_float<To> ? round_to_even(product)
                    : Saturates   ? bounds.clamp(product)
                                  : product;
      }
      io.store<kCastOut>(convert<To>(values));
    }
  }
};

// Calls `visit(Tag<T>{})` if `dtype` is one of the types.
template <class... T, class Visit>
void among(DType dtype, Visit&& visit) {
  ((dtype == Tag<T>::dtype ? visit(Tag<T>{}) : void()), ...);
}

template <class Set>
bool run_scaled(On<Set> isa, const CastRule& rule, const Loop& loop) {
  if (rule.scaling == Scaling::none || rule.scale_type != DType::f32 || rule.stochastic)
    return false;
  bool found = false;
  const auto run_for = [&](auto to, auto from) {
    using To = typename decltype(to)::type;
    using Cast = ScaledCast<To, typename decltype(from)::type>;
    const Cast cast(rule, loop);
    Kernel kernel = Cast::template run<false>;
    if constexpr (format<To>().is_float() && format<To>().has_inf()) {
      if (rule.saturate) kernel = Cast::template run<true>;
    }
    run(isa, kernel, &cast, loop, 1);
    found = true;
  };
  const auto try_between = [&](DType byte, DType wide, auto visit) {
    among<e4m3fn, e5m2, i8, u8>(byte, [&](auto narrow) {
      among<f32, bf16, f16>(wide, [&](auto other) { visit(narrow, other); });
    });
  };
  try_between(rule.to, rule.from, run_for);
  try_between(rule.from, rule.to, [&](auto from, auto to) { run_for(to, from); });
  return found;
}

// Stochastic rounding of float32, with no other option.
struct NoisyBfloat16 {
  static constexpr int operands = kCastOperands;

  u64 key;

  TORCHOPS_HOST void operator()(const Cursor& io) const {
    const auto& given = io.load<f32, kCastIn>();
    const auto random = noise_of<kCastPosition>(io, key, 0);
    io.store<kCastOut>(noisy_bf16(given, random));
  }
};

// Narrow elements that only move are cheaper than most casts.
inline float cost_of_pair(const CastRule& rule) {
  const Format from = format(rule.from), to = format(rule.to);
  const bool moves = rule.from == rule.to || !(from.is_float() || to.is_float());
  return moves ? lesser((from.size + to.size) / 8.0f, 1.0f) : 1;
}

}  // namespace TORCHOPS_ISA

template <class Set>
void cast(On<Set> isa, const CastRule& rule, const Loop& loop, u64* first) {
  if (!first && !rule.has_options())
    return run(isa, pair_kernel(rule), &rule, loop, cost_of_pair(rule));
  if (!first && run_scaled(isa, rule, loop)) return;
  if (!first && rule.stochastic && !rule.saturate && rule.scaling == Scaling::none &&
      rule.from == DType::f32 && rule.to == DType::bf16) {
    const NoisyBfloat16 cast{noise_key(rule.seed)};
    return run(isa, run_packs<NoisyBfloat16>, &cast, loop, 2);
  }
  const auto run_staged = [&](const auto& options) {
    const StagedCast staged(rule, options, !first);
    run(isa, StagedCast::run, &staged, loop, rule.stochastic ? 4 : 2);
  };
  with_carrier(rule, [&](auto tag) {
    using C = typename decltype(tag)::type;
    if (first) run_staged(FindOverflow<C, kCarried>(rule, first));
    else run_staged(GeneralCast<C, kCarried, kCarried>(rule));
  });
}

}  // namespace torchops::detail::cpu
