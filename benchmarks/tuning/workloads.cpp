// The program that sweep.py builds for each value of a tuning constant. It prints the time in
// microseconds of each workload named on the command line: on the CPU or, when compiled as CUDA, on
// the GPU. It includes the kernels' own headers, but instantiates only a few dtypes.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#ifdef __CUDACC__
#include "cast/cuda_kernels.cuh"
#include "cast/specialised_traits.h"
#include "engine/cuda/batch_plan.h"
#include "engine/cuda/batches.cuh"
#include "shuffle/tuned_shuffle.cu"
#else
#include <omp.h>

#include "engine/cpu/elementwise.h"
#ifdef SHUFFLES
#include "shuffle/cpu_shuffle.cpp"
#include "shuffle/interleave.h"
#include "shuffle/planes.h"
#endif
#endif
#include "cast/functors.h"

using namespace torchops::detail;

#ifdef __CUDACC__
constexpr i64 kLarge = 1 << 27;
#else
constexpr i64 kLarge = 1 << 25;
#endif
char *source, *target;

// A Dim is a size with the output's and the input's strides, in elements. Lists of them start with
// the innermost dimension.
struct Dim {
  i64 size, out, in;
};

template <class To, class From>
IterSpace loop_of(std::vector<Dim> dims, i64 offset = 0) {
  IterSpace space;
  space.add(Role::output, u64(target) + offset * sizeof(To), sizeof(To));
  space.add(Role::input, u64(source) + offset * sizeof(From), sizeof(From));
  for (const Dim dim : dims) {
    const int d = space.add_dim(dim.size);
    space.operand[0].stride[d] = dim.out * sizeof(To);
    space.operand[1].stride[d] = dim.in * sizeof(From);
  }
  while (space.count < kCastOperands) space.add(Role::immediate, bit_cast<u32>(0.5f), 0);
  space.simplify();
  return space;
}

std::vector<Dim> transposes(i64 side, i64 count = 1) {
  return {{side, 1, side}, {side, side, 1}, {count, side * side, side * side}};
}

#ifdef __CUDACC__
void wait() { cuda::check_launch(cudaDeviceSynchronize()); }

template <class To, class From>
void cast(const IterSpace& space, Scaling scaling = Scaling::none) {
  using namespace cuda;
  const CastRule rule{Tag<From>::dtype, Tag<To>::dtype, DType::f32, scaling};
  if (space.is_flat() && !rule.has_options()) {
    const PairCast<To, From> pair;
    return plan_launches(space, pair.gpu_pack_size, {true},
                         [&](const ElementwiseLaunch& launch, auto&) {
                           launch_kernel(flat_kernel<PairCast<To, From>>, launch.blocks, 0, nullptr,
                                         {&pair, &launch.flat});
                         });
  }
  const GeneralCast<f32, sizeof(From), sizeof(To)> f(rule);
  const GeneralCast<f32, sizeof(From), sizeof(To), true> specialised(rule);
  plan_launches(space, f.gpu_pack_size, {false, true, true},
                [&](const ElementwiseLaunch& launch, const IterSpace& part) {
                  const auto start_lean = [&](auto traits) {
                    launch_elementwise<decltype(traits)::strategy, decltype(traits)>(
                        specialised, launch, nullptr);
                  };
                  if (with_specialised_traits(rule, launch, part, start_lean)) return;
                  if (launch.strategy == Strategy::boxed)
                    launch_elementwise<Strategy::boxed, GenericTraits>(f, launch, nullptr);
                  else if (launch.strategy == Strategy::tiled)
                    launch_elementwise<Strategy::tiled, GenericTraits>(f, launch, nullptr);
                  else launch_elementwise<Strategy::strided, GenericTraits>(f, launch, nullptr);
                });
}

template <int Rank>
void cast_list(int count, std::vector<Dim> dims) {
  using namespace cuda;
  using F = GeneralCast<f32, 4, 2>;
  const F f({DType::f32, DType::bf16});
  using Entry = StridedParams<kCastOperands, Rank>;
  Queue queue(sizeof(Entry), [&](u32 blocks, u32, const void* batch) {
    launch_kernel(batch_kernel<F, Entry>, blocks, 0, nullptr, {&f, batch});
  });
  for (i64 i = 0, offset = 0; i < count; ++i) {
    const IterSpace space = loop_of<bf16, f32>(dims, offset);
    offset += space.elements();
    if (Rank > 1 && space.elements() > kLaunchAloneAbove) cast<bf16, f32>(space);
    else queue.add_strided<Entry>(space, F::gpu_pack_size);
  }
  queue.flush();
}
#else
void wait() {}

void cpu::parallel_for(i64 count, i64 grain_size, Part part, void* context) {
  if (count <= grain_size) return part(0, count, context);
#pragma omp parallel
  {
    const i64 share = ceil_div<i64>(count, omp_get_num_threads());
    const i64 begin = share * omp_get_thread_num();
    if (begin < count) part(begin, std::min(count, begin + share), context);
  }
}

template <class To, class From>
void cast(const IterSpace& space) {
  const PairCast<To, From> pair;
  cpu::run(cpu::IsaTag<Isa>{}, cpu::run_packs<PairCast<To, From>>, &pair, space, 1);
}
#endif

// Shuffles a float16 tensor of 116 channels, in channels_last.
void shuffle([[maybe_unused]] i64 pixels) {
#ifdef SHUFFLES
  const Shuffle s{pixels, 116, 2, 2, 1, 1, {source}, {232}, {target}};
#ifdef __CUDACC__
  cuda::shuffle(s, nullptr);
#else
  cpu::shuffle(s);
#endif
#endif
}

void to_float(i64 count, i64 offset = 0) {
  cast<f32, f16>(loop_of<f32, f16>({{count, 1, 1}}, offset));
}
void transpose(i64 side, i64 count) {
  cast<bf16, f32>(loop_of<bf16, f32>(transposes(side, count)));
}

constexpr i64 kPixels = 224 * 224, kImage = 3 * kPixels, kImages = kLarge / 4 / kImage;

const std::map<std::string, std::function<void()>> kWorkloads = {
    {"tiny", [] { to_float(1 << 13); }},
    {"small", [] { to_float(1 << 17); }},
    {"medium", [] { to_float(1 << 21); }},
    {"flat", [] { to_float(kLarge); }},
    {"offset", [] { to_float(kLarge, 4); }},
    {"narrowing", [] { cast<bf16, f32>(loop_of<bf16, f32>({{kLarge, 1, 1}})); }},
    {"sliced", [] { cast<f32, f16>(loop_of<f32, f16>({{1 << 21, 1, 2}})); }},
    {"transposed", [] { transpose(kLarge == 1 << 27 ? 8192 : 2000, 1); }},
    {"transposed_odd", [] { transpose(kLarge == 1 << 27 ? 8191 : 2047, 1); }},
    {"transposed_7", [] { transpose(7, 1 << 20); }},
    {"transposed_24", [] { transpose(24, 1 << 17); }},
    {"image",
     [] {
       cast<f16, u8>(
           loop_of<f16, u8>({{kPixels, 1, 3}, {3, kPixels, 1}, {kImages, kImage, kImage}}));
     }},
    {"image_last",
     [] {
       cast<f16, u8>(
           loop_of<f16, u8>({{3, 1, kPixels}, {kPixels, 3, 1}, {kImages, kImage, kImage}}));
     }},
    {"shuffle", [] { shuffle(1024 * 784); }},
    {"shuffle_medium", [] { shuffle(32 * 784); }},
    {"shuffle_small", [] { shuffle(4 * 784); }},
    {"shuffle_tiny", [] { shuffle(49); }},
#ifdef __CUDACC__
    {"scaled_offset",
     [] { cast<bf16, f32>(loop_of<bf16, f32>({{kLarge, 1, 1}}, 1), Scaling::number); }},
    {"scaled_offset_small",
     [] { cast<bf16, f32>(loop_of<bf16, f32>({{1 << 18, 1, 1}}, 1), Scaling::number); }},
    {"list", [] { cast_list<1>(300, {{1 << 17, 1, 1}}); }},
    {"list_tiny", [] { cast_list<1>(300, {{1 << 10, 1, 1}}); }},
    {"list_transposed", [] { cast_list<4>(16, transposes(2048)); }},
    {"list_transposed_small", [] { cast_list<4>(200, transposes(256)); }},
#endif
};

int main(int count, char** names) {
  constexpr i64 bytes = 4 * kLarge + 4096;
  std::vector<u16> data(kLarge == 1 << 27 ? 1 << 22 : bytes / 2);
  for (size_t i = 0; i < data.size(); ++i) data[i] = 0x3000 + random_bits(1, i) % 0x1000;
#ifdef __CUDACC__
  cudaMalloc(&source, bytes), cudaMalloc(&target, bytes);
  cudaMemcpy(source, data.data(), 1 << 23, cudaMemcpyDefault);
  for (i64 done = 1 << 23; done < 4 * kLarge; done *= 2)
    cudaMemcpy(source + done, source, done, cudaMemcpyDefault);
#else
  source = reinterpret_cast<char*>(data.data());
  target = static_cast<char*>(std::aligned_alloc(64, bytes));
#endif
  for (int n = 1; n < count; ++n) {
    const auto time = [&](int calls) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls; ++call) kWorkloads.at(names[n])();
      wait();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
             calls;
    };
    time(1);
    const int calls = 1 + 0.01 / time(1);
    std::printf("%.2f\n", 1e6 * std::min({time(calls), time(calls), time(calls), time(calls)}));
  }
}
