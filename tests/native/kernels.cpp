// Checks the CPU kernels, and the GPU kernels' indexing on the host, against naive loops, over
// random layouts in exactly sized buffers. It is built with AddressSanitizer and UBSan.
#include <set>

#include "cast/cast.h"
#include "cast/functors.h"
#include "cast/specialised_traits.h"
#include "cast/stepped.h"
#include "emulation.h"
#include "engine/aliasing.h"
#include "shuffle/long_channels.cuh"
#include "shuffle/short_channels.cuh"

// Replaces the thread pool with three uneven parts, to put thread boundaries in odd places.
void cpu::parallel_for(i64 count, i64, Part part, void* context) {
  const i64 cuts[] = {0, count / 3, count / 2, count};
  for (int i = 0; i < 3; ++i) {
    if (cuts[i] < cuts[i + 1]) part(cuts[i], cuts[i + 1], context);
  }
}

namespace {

// Gives the last operand of `space` a random layout, and returns the number of bytes that it spans.
size_t lay_out(IterSpace& space, bool may_broadcast) {
  Operand& x = space.operand[space.count - 1];
  std::vector<int> order(space.rank);
  for (int d = 0; d < space.rank; ++d) order[d] = d;
  if (rng() % 2) std::shuffle(order.begin(), order.end(), rng);
  i64 stride = x.size * one_of({1, 1, 1, 1, 1, 2}), span = x.size;
  for (const int d : order) {
    if (may_broadcast && rng() % 4 == 0) continue;
    x.stride[d] = stride;
    span += stride * (space.size[d] - 1);
    stride *= space.size[d] + (rng() % 6 == 0);
  }
  return span;
}

bool emulate_stepped_cast(const CastRule& rule, const IterSpace& space) {
  using namespace cuda;
  return plan_stepped_cast(
      rule, space, [](const auto& f, auto traits, const ElementwiseLaunch& launch) {
        using Traits = decltype(traits);
        ++reached[is_same<Traits, GenericTraits> ? "steps" : "specialised steps"];
        emulate<Strategy::strided, Traits>(f, launch);
      });
}

// Chooses a kernel as cast/general_cast.cu and pair_cast.cu do, and emulates it. For a cast without
// options, `Specialised` is `F`.
template <class F, class Specialised, class Stochastic>
void emulate_cast(const F& f, const Specialised& specialised, const CastRule& rule,
                  const IterSpace& space) {
  using namespace cuda;
  constexpr bool has_flat = is_same<F, Specialised>;
  if (emulate_stepped_cast(rule, space)) return;
  plan_launches(space, F::gpu_pack_size, {has_flat, true, true},
                [&](const ElementwiseLaunch& launch, const IterSpace& part) {
                  const auto emulate_specialised = [&](auto traits) {
                    using Traits = decltype(traits);
                    ++reached[Traits::strategy == Strategy::boxed     ? "specialised boxes"
                              : Traits::access(1) == Access::dense    ? "specialised dense"
                              : Traits::strategy == Strategy::strided ? "specialised slice"
                              : Traits::access(0) == Access::staged   ? "specialised staged output"
                                                                      : "specialised staged input"];
                    emulate<Traits::strategy, Traits>(specialised, launch);
                  };
                  if (with_specialised_traits(rule, launch, part, emulate_specialised)) return;
                  if constexpr (!has_flat) {
                    if (rule.stochastic && is_dense_stochastic(rule, launch, part))
                      return ++reached["stochastic run"],
                             emulate<Strategy::strided, DenseTraits>(Stochastic(rule), launch);
                  }
                  if (launch.strategy == Strategy::strided) {
                    ++reached["strided"], emulate<Strategy::strided, GenericTraits>(f, launch);
                  } else if (launch.strategy == Strategy::tiled) {
                    ++reached[launch.tile_params.stages_outputs ? "staged output" : "staged input"];
                    emulate<Strategy::tiled, GenericTraits>(f, launch);
                  } else if (launch.strategy == Strategy::boxed) {
                    ++reached["boxes"], emulate<Strategy::boxed, GenericTraits>(f, launch);
                  } else if constexpr (has_flat) {
                    ++reached["flat"], emulate<Strategy::flat, GenericTraits>(f, launch);
                  }
                });
}

// Cuts the iteration space into uneven parts and runs them as a batch, as cast_many runs tensors.
template <int Rank, class F>
void emulate_batch(const F& f, const IterSpace& space) {
  using Entry = cuda::StridedParams<kCastOperands, Rank>;
  cuda::Queue queue(sizeof(Entry), [&](u32 blocks, u32, const void* given) {
    const auto batch = *static_cast<const cuda::Batch<Entry>*>(given);
    for (u32 block = 0; block < blocks; ++block)
      each_thread([&](u32 t) { cuda::run_batch(f, batch, block, t); });
  });
  const int outer = space.rank - 1;
  for (i64 first = 0, count; first < space.size[outer]; first += count) {
    const i64 left = space.size[outer] - first;
    count = between(1, std::min(left, one_of({9, 9000})));
    IterSpace part(space);
    part.narrow(outer, first, count);
    queue.add_strided<Entry>(part, F::gpu_pack_size);
  }
  queue.flush();
  ++reached[Rank == 1 ? "batch of runs" : "batch of strided spaces"];
}

template <class T>
bool same_value(T a, T b) {
  const f64 x = convert<f64>(a), y = convert<f64>(b);
  return std::memcmp(&a, &b, sizeof(T)) == 0 || (x != x && y != y);
}

template <class To, class From, bool Options>
void check_cast() {
  IterSpace space;
  const int rank = one_of({1, 2, 2, 3, 3, 4, 6, 15});
  for (int d = 0; d < rank; ++d) {
    const i64 size = rank == 1    ? between(1, one_of({5000, 40000}))
                     : rank == 15 ? 2
                                  : one_of({1, 2, 3, 4, 7, 16, 49, 64, 130, 300});
    space.add_dim(space.elements() * size > 40000 ? 1 : size);
  }
  // Some cases are made large enough for the boxed kernel.
  if (rng() % 3 == 0) space.size[rng() % rank] *= 40000 / space.elements();
  std::vector<Buffer> buffers;
  buffers.reserve(3);
  const auto add = [&](Role role, int size, bool may_broadcast) {
    Operand& x = space.add(role, 0, size);
    const size_t span = lay_out(space, may_broadcast);
    x.address = u64(buffers.emplace_back(span, size * one_of({0, 0, 1, 2, 3, 5})).data());
  };
  add(Role::output, sizeof(To), false);
  add(Role::input, sizeof(From), rng() % 4 == 0);
  CastRule rule{Tag<From>::dtype, Tag<To>::dtype};
  if (Options) {
    rule.scaling = Scaling::tensor, rule.stochastic = rng() % 2, rule.seed = rng();
    if (rule.stochastic && rng() % 2) {
      add(Role::input, sizeof(f32), true);
    } else {  // the specialised kernels need a single scale
      space.add(Role::input, u64(buffers.emplace_back(sizeof(f32)).data()), sizeof(f32));
    }
    space.add(Role::position, one_of({0, 5, (1ll << 32) - 2048, (1ll << 32) - 99}), 1);
    lay_out(space, false);
  }
  while (space.count < kCastOperands) space.add(Role::immediate, 0, 0);
  if (Options && rank == 1) space.size[0] = std::max<i64>(space.size[0] & -one_of({1, 16}), 1);
  IterSpace simple(space);
  simple.simplify();

  const std::vector<char> before = buffers[0].storage;
  const auto verify = [&](const char* what) {
    each_element(space, [&](const u64* at) {
      const From x = *reinterpret_cast<const From*>(at[kCastIn]);
      To wanted = convert<To>(x);
      if constexpr (Options) {
        const f32 scaled = convert<f32>(x) * *reinterpret_cast<const f32*>(at[kCastScale]);
        const u32 random = random_bits(random_key(rule.seed), at[kCastPosition]);
        wanted = convert<To>(rule.stochastic ? pick_neighbour<To>(scaled, random) : scaled);
      }
      char* got = reinterpret_cast<char*>(at[kCastOut]);
      expect(same_value(*reinterpret_cast<To*>(got), wanted), what);
      std::memcpy(got, &before[got - buffers[0].storage.data()], sizeof(To));
    });
    expect(buffers[0].storage == before, "a byte between the elements was written");
  };
  cpu::cast(rule, simple);
  verify("CPU cast");
  using General = GeneralCast<f32, sizeof(From), sizeof(To)>;
  if constexpr (Options) {
    using Specialised = GeneralCast<f32, sizeof(From), sizeof(To), true>;
    emulate_cast<General, Specialised, StochasticCast<To, sizeof(From)>>(
        General(rule), Specialised(rule), rule, simple);
    verify("GPU cast");
    if (simple.rank > 4) return;
    if (simple.rank == 1) emulate_batch<1>(General(rule), simple);
    else emulate_batch<4>(General(rule), simple);
  } else {
    emulate_cast<PairCast<To, From>, PairCast<To, From>, void>({}, {}, rule, simple);
  }
  verify("GPU cast or batch");
}

// Casts random bits with every dtype pair and option, for the sanitizers. The Python tests check
// the values.
void run_all_pairs() {
  for (int from = 0; from < 17; ++from) {
    for (int to = 0; to < 17; ++to) {
      for (int options = 0; options < 8; ++options) {
        CastRule rule{DType(from),       DType(to),
                      DType::f32,        options & 1 ? Scaling::tensor : Scaling::none,
                      bool(options & 2), (options & 4) && format(DType(to)).is_float()};
        constexpr i64 count = 333;
        IterSpace space;
        space.add_dim(count);
        const int sizes[] = {format(rule.to).size, format(rule.from).size, 4};
        Buffer buffers[] = {Buffer(count * sizes[0]), Buffer(count * sizes[1]), Buffer(count * 4)};
        for (int k = 0; k < 3; ++k)
          space.add(k ? Role::input : Role::output, u64(buffers[k].data()), sizes[k]).stride[0] =
              sizes[k];
        space.add(Role::position, 0, 1).stride[0] = 1;
        cpu::cast(rule, space);
        u64 first = ~0ull;
        cpu::cast(rule, space, &first);
        expect(first == ~0ull || first < count, "overflow position");
      }
    }
  }
}

void check_shuffle() {
  Shuffle s;
  const i64 size = one_of({1, 2, 4, 8}), ways = one_of({1, 2, 2, 3, 4, 5, 8}),
            other = one_of({1, 2, 3});
  s.plane = size * one_of({1, 1, 1, 1, 2, 3, 9, 16, 49, 196});
  s.rows = s.plane < 16 ? one_of({1, 5, 49, 700}) : between(1, 4);
  s.channels = ways * other * one_of({1, 2, 12, 29});
  const int form = rng() % 3;  // 0: shuffle_channel, 1: cat_shuffle, 2: unshuffle_split
  s.groups = form == 2 ? s.channels / ways : ways;
  s.sources = form == 0 ? 1 : form == 1 ? ways : other;
  s.targets = form == 0 ? 1 : form == 1 ? other : ways;
  std::vector<Buffer> sources, targets;
  for (int p = 0; p < s.sources; ++p) {
    s.source_row_stride[p] = s.source_row_bytes() * one_of({1, 1, 2}) + size * one_of({0, 0, 0, 1});
    sources.emplace_back((s.rows - 1) * s.source_row_stride[p] + s.source_row_bytes(),
                         size * one_of({0, 0, 1, 3}));
  }
  for (int t = 0; t < s.targets; ++t) targets.emplace_back(s.rows * s.target_row_bytes());
  for (int p = 0; p < s.sources; ++p) s.source[p] = sources[p].data();
  for (int t = 0; t < s.targets; ++t) s.target[t] = targets[t].data();

  const auto verify = [&](const char* what) {
    const i64 n = s.channels / s.groups, per_source = s.channels / s.sources,
              per_target = s.channels / s.targets;
    for (i64 row = 0; row < s.rows; ++row) {
      for (i64 from = 0; from < s.channels; ++from) {
        const i64 to = from % n * s.groups + from / n, p = from / per_source;
        char* got = s.target[to / per_target] + (row * per_target + to % per_target) * s.plane;
        expect(!std::memcmp(
                   got, s.source[p] + row * s.source_row_stride[p] + from % per_source * s.plane,
                   s.plane),
               what);
        std::memset(got, 0x5a, s.plane);
      }
    }
  };
  cpu::shuffle(s);
  verify("CPU shuffle");
  if (s.plane >= 16) {
    const cuda::LongChannelShuffle plan(s);

    ++reached[s.alignment() == 16 ? "aligned planes" : "odd planes"];
    for (u32 block = 0; block < plan.blocks() * s.targets; ++block) {
      const u32 target = block % s.targets, at = block / s.targets;
      plan.with_variant([&](auto unit, auto single) {
        each_thread([&](u32 t) { plan.run<unit(), single()>(target, at, t); });
      });
    }
  } else if (cuda::ShortChannelShuffle::takes(s)) {
    const cuda::ShortChannelShuffle plan(s);
    ++reached["rows"];
    expect(plan.shared_bytes <= cuda::kMaxSharedBytes, "shared memory");
    for (u32 block = 0; block < plan.blocks(); ++block) {
      std::vector<char> shared(plan.shared_bytes);
      each_thread([&](u32 t) { plan.stage(shared.data(), block, t); });
      with_size(plan.unit, [&](auto tag) {
        each_thread(
            [&](u32 t) { plan.gather<typename decltype(tag)::type>(shared.data(), block, t); });
      });
    }
  } else {
    return;
  }
  verify("GPU shuffle");
}

void check_aliasing() {
  const auto random_view = [] {
    ByteView view{u64(1000 + between(0, 40)), one_of({1, 2, 4}), {}};
    for (int d = between(0, 3); d > 0; --d)
      view.dims.push_back({view.element_size * between(0, 9), between(1, 3)});
    return view;
  };
  const auto bytes_of = [](const ByteView& view) {
    std::vector<u64> bytes;
    for (i64 b = 0; b < view.element_size; ++b) bytes.push_back(view.address + b);
    for (const Term dim : view.dims) {
      const size_t count = bytes.size();
      for (size_t i = 0; i < count * dim.max; ++i) bytes.push_back(bytes[i] + dim.step);
    }
    return bytes;
  };
  const ByteView a = random_view(), b = random_view();
  const auto of_a = bytes_of(a), of_b = bytes_of(b);
  const std::set<u64> distinct(of_a.begin(), of_a.end());
  expect(overlaps_itself(a) == (distinct.size() < of_a.size()), "overlaps_itself");
  expect(share_memory(a, b) ==
             std::any_of(of_b.begin(), of_b.end(), [&](u64 byte) { return distinct.count(byte); }),
         "share_memory");
}

void check_divider() {
  const u64 divisor = between(1, 1ll << between(0, 31));
  for (const u64 n : {u64(between(0, (1ll << 31) - 1)), (1ull << 31) - 1, divisor - 1}) {
    const Division got = Divider::by(divisor).divide(n);
    expect(got.quotient == n / divisor && got.remainder == n % divisor, "Divider");
  }
}

}  // namespace

int main() {
  run_all_pairs();
  for (current_case = 0; current_case < 150; ++current_case) {
    check_cast<u8, u8, false>();
    check_cast<f32, f16, false>();
    check_cast<i16, f64, false>();
    check_cast<bf16, f32, false>();
    for (int i = 0; i < 3; ++i) check_cast<e4m3fn, bf16, true>();
    for (int i = 0; i < 4; ++i) check_shuffle();
    for (int i = 0; i < 100; ++i) check_aliasing(), check_divider();
  }
  std::printf("%s\n", cpu::kIsaNames[cpu::chosen_isa()]);
  for (const auto& [path, count] : reached) std::printf("%s: %d\n", path.c_str(), count);
}
