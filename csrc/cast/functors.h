// The casts as functors for the engine, on both devices. A functor gets a cursor `io` over
// `IO::pack_size` elements, loads packs from it by operand number, and stores packs to it.
#pragma once

#include "../engine/cuda/tuning.h"
#include "../numeric/convert.h"
#include "rule.h"

namespace torchops::detail {
inline namespace TORCHOPS_ISA {

// Casts without options. It is instantiated for each pair of dtypes, so it must stay this small.
template <class To, class From>
struct PairCast {
  static constexpr int operands = 2, outputs = 1;
  static constexpr int gpu_pack_size = cuda::kPackBytes / max_of(sizeof(To), sizeof(From));

  template <class IO>
  TORCHOPS_INLINE void operator()(const IO& io) const {
    io.template store<kCastOut>(convert<To>(io.template load<From, kCastIn>()));
  }
};

// In place of an element size, this says that the operand is already of the compute type.
constexpr int kInComputeType = -1;

// Loads operand K, whose dtype is known only at run time, and converts it to C. `Bytes` is its
// element size, or 0 if that too is known only at run time.
template <class C, int Bytes, int K, class IO>
TORCHOPS_INLINE Pack<C, IO::pack_size> load_as(const IO& io, DType dtype) {
  if constexpr (Bytes == kInComputeType) {
    return io.template load<C, K>();
  } else if constexpr (Bytes == 0) {
    const int size = format(dtype).size;
    if (size == 1) return load_as<C, 1, K>(io, dtype);
    if (size == 2) return load_as<C, 2, K>(io, dtype);
    if (size == 4) return load_as<C, 4, K>(io, dtype);
    return load_as<C, 8, K>(io, dtype);
  } else {
    const auto& bits = io.template load<Unsigned<Bytes>, K>();
#define TORCHOPS_CASE(T)                                               \
  if constexpr (sizeof(T) == Bytes && (is_float<C> || !is_float<T>)) { \
    if (dtype == DType::T) return convert<C>(view_as<T>(bits));        \
  }
    TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
    __builtin_unreachable();
  }
}

// Converts `values` to `dtype` and stores them to operand K. `Bytes` is as for `load_as`.
template <int Bytes, int K, class C, class IO>
TORCHOPS_INLINE void store_as(const IO& io, DType dtype, const Pack<C, IO::pack_size>& values) {
  if constexpr (Bytes == kInComputeType) {
    io.template store<K>(values);
  } else if constexpr (Bytes == 0) {
    const int size = format(dtype).size;
    if (size == 1) store_as<1, K>(io, dtype, values);
    else if (size == 2) store_as<2, K>(io, dtype, values);
    else if (size == 4) store_as<4, K>(io, dtype, values);
    else store_as<8, K>(io, dtype, values);
  } else {
    Pack<Unsigned<Bytes>, IO::pack_size> bits;
    switch (dtype) {
#define TORCHOPS_CASE(T)                                                                   \
  case DType::T:                                                                           \
    if constexpr (sizeof(T) == Bytes) bits = view_as<Unsigned<Bytes>>(convert<T>(values)); \
    else __builtin_unreachable();                                                          \
    break;
      TORCHOPS_EACH_DTYPE(TORCHOPS_CASE)
#undef TORCHOPS_CASE
      default:
        __builtin_unreachable();
    }
    io.template store<K>(bits);
  }
}

// Loads and scales the input, which is the first half of a cast with options. If `Bytes` is
// positive, a scale tensor must be float32, float16 or bfloat16. With `Specialised`, it must be of
// type C and have one value for each pack.
template <class C, int Bytes, bool Specialised = false>
struct CastSource {
  CastRule rule;
  // A scaled cast to an integer rounds to nearest even, whereas an unscaled one truncates.
  bool rounds;

  explicit CastSource(const CastRule& rule)
      : rule(rule), rounds(rule.scaling != Scaling::none && format(rule.to).is_integer()) {}

  template <class IO>
  TORCHOPS_INLINE Pack<C, IO::pack_size> load(const IO& io) const {
    return load_as<C, Bytes, kCastIn>(io, rule.from);
  }

  // Returns the scaled values, to which the overflow and rounding rules apply.
  template <class IO>
  TORCHOPS_INLINE Pack<C, IO::pack_size> load_scaled(const IO& io) const {
    if constexpr (!is_float<C>) {
      return load(io);
    } else {
      // A factor that the whole pack shares is loaded first, so that both loads are in flight
      // together.
      bool one_factor = rule.scaling == Scaling::number;
      C factor = bit_cast<C>(Unsigned<sizeof(C)>(io.template immediate<kCastScale>()));
      if (Bytes != kInComputeType && rule.scaling == Scaling::tensor &&
          (Specialised || rule.scale_type == Tag<C>::dtype)) {
        one_factor = io.template load_if_uniform<kCastScale>(factor);
      }
      auto values = load(io);
      if (one_factor) {
        TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] *= factor;
      } else if constexpr (!Specialised) {
        if (rule.scaling == Scaling::tensor) {
          const auto factors = load_factors(io);
          TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] *= factors[e];
        }
      }
      if (rounds) {
        TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] = round_to_even(values[e]);
      }
      return values;
    }
  }

 private:
  template <class IO>
  TORCHOPS_INLINE Pack<C, IO::pack_size> load_factors(const IO& io) const {
    if constexpr (Bytes <= 0) {
      return load_as<C, Bytes, kCastScale>(io, rule.scale_type);
    } else {
      if (rule.scale_type == DType::f32) return io.template load<f32, kCastScale>();
      const auto& bits = io.template load<u16, kCastScale>();
      return rule.scale_type == DType::f16 ? convert<C>(view_as<f16>(bits))
                                           : convert<C>(view_as<bf16>(bits));
    }
  }
};

// Casts with any options. Dtypes and options are run-time values, tested once for each pack,
// because a kernel for each combination would take hours to build. `In` and `Out` fix the element
// sizes unless they are 0, which lets a GPU thread hold more elements. `Specialised` leaves out
// stochastic rounding and scales that vary within a pack, to save registers.
template <class C, int In = 0, int Out = 0, bool Specialised = false>
struct GeneralCast {
  static constexpr int operands = kCastOperands, outputs = 1;
  static constexpr int gpu_pack_size =
      In == 0 ? 4 : min_of(32 / max_of(In, 1), 16 / max_of(Out, 1));

  CastSource<C, In, Specialised> source;
  Bounds<C> bounds{};
  Neighbours<C> neighbours{};

  explicit GeneralCast(const CastRule& rule) : source(rule) {
    if (rule.saturate) bounds = Bounds<C>::of(rule.to);
    if (rule.stochastic) neighbours = Neighbours<C>::of(rule.to);
  }

  template <class IO>
  TORCHOPS_INLINE void operator()(const IO& io) const {
    auto values = source.load_scaled(io);
    if (bounds.active) {
      TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] = bounds.clamp(values[e]);
    }
    if (!Specialised && source.rule.stochastic) pick_neighbours(io, values);
    store_as<Out, kCastOut>(io, source.rule.to, values);
  }

 private:
  template <class IO>
  TORCHOPS_INLINE void pick_neighbours(const IO& io, Pack<C, IO::pack_size>& values) const {
    const CastRule& rule = source.rule;
    const u64 key = random_key(rule.seed_address ? *rule.seed_address : rule.seed);
    const auto random = random_bits_of<kCastPosition>(io, key, 0);
    if constexpr (is_float<C>) {
      if (neighbours.has_own_subnormals()) {
        TORCHOPS_STATIC_FOR(e, IO::pack_size)
          values[e] = neighbours.template pick<true>(values[e], random[e]);
      } else {
        TORCHOPS_STATIC_FOR(e, IO::pack_size)
          values[e] = neighbours.template pick<false>(values[e], random[e]);
      }
    } else {
      TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] = neighbours.pick(values[e], random[e]);
    }
  }
};

// Casts a dense tensor with stochastic rounding on the GPU. The positions within a pack must be
// consecutive and share their high 32 bits. Knowing the target dtype saves most of GeneralCast's
// instructions.
template <class To, int In>
struct StochasticCast {
  static constexpr int operands = kCastOperands, outputs = 1;
  static constexpr int gpu_pack_size = GeneralCast<f32, In, sizeof(To)>::gpu_pack_size;

  CastSource<f32, In, true> source;

  explicit StochasticCast(const CastRule& rule) : source(rule) {}

  template <class IO>
  TORCHOPS_INLINE void operator()(const IO& io) const {
    const CastRule& rule = source.rule;
    const u64 seed = rule.seed_address ? *rule.seed_address : rule.seed;
    const u64 first = io.template positions<kCastPosition>()[0];
    auto values = source.load_scaled(io);
    if (rule.saturate) {
      TORCHOPS_STATIC_FOR(e, IO::pack_size) values[e] = saturate<To>(values[e]);
    }
    // The seed is first used here, so that its load and the input's are in flight together.
    const u64 key = random_key(seed);
    const auto random = [&](int e) { return random_bits(key, u32(first) + e, u32(first >> 32)); };
    io.template store<kCastOut>(round_stochastic<To>(values, random, ByMultiplying{}));
  }
};

// Finds the least position of an element that overflow="raise" refuses, by atomic min on `*first`.
template <class C, int In = 0>
struct FindOverflow {
  static constexpr int operands = kCastOperands;
  static constexpr int gpu_pack_size = 4;

  CastSource<C, In> source;
  Range<C> range;
  u64* first;

  FindOverflow(const CastRule& rule, u64* first)
      : source(rule), range(Range<C>::of(rule.to)), first(first) {}

  template <class IO>
  TORCHOPS_INLINE void operator()(const IO& io) const {
    const auto values = source.load_scaled(io);
    int suspects = 0;
    TORCHOPS_STATIC_FOR(e, IO::pack_size) suspects |= !range.includes_finite(values[e]);
    if (!suspects) return;
    const auto given = source.load(io);
    const auto& positions = io.template positions<kCastPosition>();
    u64 lowest = ~0ull;
    TORCHOPS_STATIC_FOR(e, IO::pack_size) {
      // A finite input whose product with the scale is inf has overflowed, even if the target has
      // inf.
      const bool became_inf = Range<C>::is_finite(f64(given[e])) && values[e] == values[e] &&
                              !Range<C>::is_finite(f64(values[e]));
      if (became_inf || range.excludes(values[e])) lowest = min_of(lowest, positions[e]);
    }
    report(lowest);
  }

 private:
  // This is an atomic minimum. Reading first avoids the atomic operation for most positions.
  TORCHOPS_INLINE void report(u64 position) const {
#if TORCHOPS_ARCH
    if (position < *static_cast<volatile u64*>(first)) atomicMin(first, position);
#else
    u64 seen = __atomic_load_n(first, __ATOMIC_RELAXED);
    while (position < seen && !__atomic_compare_exchange_n(first, &seen, position, true,
                                                           __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }
};

// Calls `visit(Tag<C>{})` for the rule's compute type.
template <class Visit>
void with_compute_type(const CastRule& rule, Visit&& visit) {
  const DType type = rule.compute_type();
  if (type == DType::f32) return visit(Tag<f32>{});
  if (type == DType::f64) return visit(Tag<f64>{});
  if (type == DType::i64) return visit(Tag<i64>{});
  return visit(Tag<u64>{});
}

// Calls `visit(PairCast<To, From>{})` for the rule's pair.
template <class Visit>
void with_pair_cast(const CastRule& rule, Visit&& visit) {
  with_dtype(rule.from, [&](auto from) {
    with_dtype(rule.to, [&](auto to) {
      visit(PairCast<typename decltype(to)::type, typename decltype(from)::type>{});
    });
  });
}

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail
