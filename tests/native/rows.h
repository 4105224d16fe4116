// Runs a generated functor of rows by the walks of both devices, and compares what they write.
#pragma once

#include <cmath>

#include "engine/cpu/row.h"
#include "engine/cpu/run.h"
#include "engine/cpu/square.h"
#include "engine/cuda/partial_sums.cuh"
#include "engine/cuda/row_plan.h"
#include "engine/cuda/rows.cuh"
#include "numeric/functions.h"
#include "teams.h"

void cpu::parallel_for(i64 count, i64 grain, Part part, void* context) {
  for (i64 begin = 0; begin < count; begin += grain)
    part(begin, std::min(begin + grain, count), context);
}

// Whichever set a panel picks, it gets this file's code.
template void cpu::transpose(cpu::On<isa::portable>, const cpu::Transposition&);
template void cpu::transpose(cpu::On<isa::avx2>, const cpu::Transposition&);
template void cpu::transpose(cpu::On<isa::avx512>, const cpu::Transposition&);

inline f32 c_exp(f32 a) { return std::exp(a); }
inline f32 c_sqrt(f32 a) { return std::sqrt(a); }

struct Described {
  Role role;
  DType dtype;
  int sweep;
  Fold fold;
  Grain grain;
  bool is_swizzled;
  std::vector<i64> strides;
};

struct RowCase {
  std::vector<i64> sizes, lengths;
  std::vector<u64> slots;
  std::vector<Described> operands;
  int processors, most_cluster, reductions;
  bool is_backward, in_place;
  i64 group;
  bool reduces_groups;
};

// Each piece gets a buffer of its own, which ends where it does.
template <class Hints>
std::vector<Buffer> fill(const RowCase& given, RowLoop& loop) {
  rng.seed(current_case);
  for (const i64 size : given.sizes) loop.add_dim(size);
  for (const i64 length : given.lengths) loop.length[loop.sweeps++] = length;
  loop.reductions = given.reductions, loop.is_backward = given.is_backward;
  loop.in_place = given.in_place;
  loop.group = given.group, loop.reduces_groups = given.reduces_groups;
  std::vector<Buffer> buffers;
  buffers.reserve(given.operands.size());
  for (const Described& x : given.operands) {
    with_dtype(x.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const int k = loop.count, size = x.role == Role::position ? 1 : sizeof(T);
      loop.piece[k] = {x.sweep, x.fold, x.dtype, 4, x.grain, x.is_swizzled};
      Operand& added = loop.add(x.role, 0, size);
      size_t span = size;
      for (int d = 0; d < loop.rank; ++d) {
        const i64 count =
            d == 0 && x.sweep >= 0 ? ceil_div(given.lengths[x.sweep], loop.per(k)) : given.sizes[d];
        span += (added.stride[d] = x.strides[d]) * (count - 1);
      }
      if (x.is_swizzled) span = ceil_div<i64>(given.sizes[1], swizzle::kRows) * x.strides[1];
      if (!added.in_memory()) return void(buffers.emplace_back(0));
      char* data =
          buffers.emplace_back(span, Hints::access(k) == Access::aligned ? 0 : size).data();
      for (size_t at = 0; at < span / size; ++at)
        reinterpret_cast<T*>(data)[at] =
            same<T, u8> ? convert<T>(between(100, 140)) : convert<T>(between(-2000, 2000) / 1000.0);
      added.address = u64(data);
    });
  }
  return buffers;
}

template <class F, class Hints>
void run_pass(const RowCase& given, cuda::RowLaunch& launch, cuda::RowMemory& memory) {
  const RowVariant& variant = launch.variant;
  expect(variant.packs == Hints::packs && variant.width == Hints::width &&
             variant.tight == Hints::tight && variant.holds_groups == Hints::holds_groups,
         "the variant");
  expect(launch.threads * launch.teams <= Hints::most_threads, "the launch bound");
  const auto* rows = static_cast<const cuda::RowsOf<F, Hints>*>(launch.geometry(memory));
  const F& f = *reinterpret_cast<const F*>(given.slots.data());
  HostTeam::launch(launch.blocks, launch.threads, launch.teams, launch.cluster(),
                   [&] { cuda::row_step<Hints, HostTeam>(f, *rows); });
}

// With one pass, both kernels are the same.
template <class F, class Hints, class LastF, class LastHints, class CpuF, class CpuHints>
void check_rows(const RowCase& given) {
  std::vector<Buffer> partials;
  const Scratch scratch = [&](i64 bytes) { return partials.emplace_back(bytes).data(); };
  RowLoop on_cpu, on_gpu;
  std::vector<Buffer> wanted = fill<Hints>(given, on_cpu), got = fill<Hints>(given, on_gpu);
  cpu::run(cpu::run_rows<CpuF, CpuHints>, given.slots.data(), on_cpu, 1, scratch);

  cuda::RowMemory memory{scratch};
  cuda::plan_rows(on_gpu, {given.processors, given.most_cluster}, [&](cuda::RowLaunch& launch) {
    (launch.variant.loads_totals ? run_pass<LastF, LastHints> : run_pass<F, Hints>)(given, launch,
                                                                                    memory);
  });
  for (const auto& folds : memory.folds) {
    for (const PartialSums& sums : folds) {
      const cuda::Summing job = cuda::Summing::of(sums);
      HostTeam::launch(job.blocks, cuda::kSummingThreads, 1, 1,
                       [&] { cuda::summing_step<HostTeam>(job); });
    }
  }

  for (size_t k = 0; k < got.size(); ++k) {
    with_dtype(given.operands[k].dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const auto at = [&](Buffer& x, size_t i) { return convert<f64>(((T*)x.data())[i]); };
      for (size_t i = 0; i < (got[k].storage.size() - got[k].skew) / sizeof(T); ++i) {
        const f64 a = at(got[k], i), b = at(wanted[k], i),
                  slack = sizeof(T) == 1   ? 0
                          : sizeof(T) == 2 ? 1e-2
                                           : 1e-4;
        expect(std::abs(a - b) <= slack * std::abs(b) + 1e-4 || (a != a && b != b), "a value");
      }
    });
  }
  ++current_case;
}
