// Runs a generated row functor through the CPU's row kernel and, on the host, through the GPU's,
// and compares their results.
#pragma once

#include <cmath>

#include "engine/cpu/row_kernel.h"
#include "engine/cpu/run.h"
#include "engine/cpu/transpose.h"
#include "engine/cuda/partial_sums.cuh"
#include "engine/cuda/row_batch_plan.h"
#include "engine/cuda/row_batches.cuh"
#include "engine/cuda/row_workspace.h"
#include "numeric/functions.h"
#include "thread_groups.h"

void cpu::parallel_for(i64 count, i64 grain_size, Part part, void* context) {
  for (i64 begin = 0; begin < count; begin += grain_size)
    part(begin, std::min(begin + grain_size, count), context);
}

// A panel picks an instruction set at run time, so the transpose is instantiated here for all
// three.
template void cpu::transpose(cpu::IsaTag<isa::portable>, const cpu::Transposition&);
template void cpu::transpose(cpu::IsaTag<isa::avx2>, const cpu::Transposition&);
template void cpu::transpose(cpu::IsaTag<isa::avx512>, const cpu::Transposition&);

inline f32 c_exp(f32 a) { return std::exp(a); }
inline f32 c_sqrt(f32 a) { return std::sqrt(a); }

struct Described {
  Role role;
  DType dtype;
  int loop;
  CrossRow cross_row;
  Granularity granularity;
  bool is_swizzled;
  Reduction reduction;
  std::vector<i64> strides;
  int gather_alignment;
  i64 last_row;  // A gathered row lies at most this many bytes after the first.
};

struct RowCase {
  std::vector<i64> sizes, lengths;
  std::vector<u64> slots;
  std::vector<Described> operands;
  int sm_count, max_cluster_size, reductions;
  bool plans_as_backward, in_place, syncs_before_stores;
  i64 quant_group_size;
  int quant_group_reductions;
  bool may_transpose;
};

// Builds the iteration space over random data. Each segment gets a buffer of its own that ends
// where the segment does, so that AddressSanitizer catches any overrun.
template <class Traits>
std::vector<Buffer> fill(const RowCase& given, RowSpace& space) {
  rng.seed(current_case);
  for (const i64 size : given.sizes) space.add_dim(size);
  for (const i64 length : given.lengths) space.length[space.loops++] = length;
  space.reductions = given.reductions, space.plans_as_backward = given.plans_as_backward;
  space.in_place = given.in_place, space.syncs_before_stores = given.syncs_before_stores;
  space.may_transpose = given.may_transpose;
  space.quant_group_size = given.quant_group_size,
  space.quant_group_reductions = given.quant_group_reductions;
  std::vector<Buffer> buffers;
  buffers.reserve(given.operands.size());
  for (const Described& x : given.operands) {
    with_dtype(x.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const int k = space.count, size = x.role == Role::position ? 1 : sizeof(T);
      space.segment[k] = {x.loop, x.cross_row, x.dtype, x.reduction, x.granularity, x.is_swizzled};
      space.segment[k].gather_alignment = x.gather_alignment;
      Operand& added = space.add(x.role, 0, size);
      size_t span = size + (x.gather_alignment ? x.last_row : 0);
      for (int d = 0; d < space.rank; ++d) {
        const i64 count = d == 0 && x.loop >= 0
                              ? ceil_div(given.lengths[x.loop], space.elements_per_entry(k))
                              : given.sizes[d];
        span += (added.stride[d] = x.strides[d]) * (count - 1);
      }
      if (x.is_swizzled) span = ceil_div<i64>(given.sizes[1], swizzle::kRows) * x.strides[1];
      if (!added.in_memory()) return void(buffers.emplace_back(0));
      const bool is_aligned =
          Traits::access(k) == Access::aligned || Traits::access(k) == Access::staged;
      char* data = buffers.emplace_back(span, is_aligned ? 0 : size).data();
      for (size_t at = 0; at < span / size; ++at)
        reinterpret_cast<T*>(data)[at] = is_same<T, u8> ? convert<T>(between(100, 140))
                                                        : convert<T>(between(-2000, 2000) / 1000.0);
      added.address = u64(data);
    });
  }
  return buffers;
}

// Runs the kernel as the second item of a batch, behind one without blocks. The batch's common
// functor has the item's slots zeroed, so their values must come from the item.
template <class Item, class Traits, class F>
void run_as_item(F f, const cuda::RowPlan& plan, const void* params, int params_bytes) {
  const cuda::RowItemLayout layout{sizeof(Item::number) / 8, params_bytes};
  expect(layout.bytes() == sizeof(Item), "an item's size");
  cuda::Queue queue(layout.bytes(), [&](u32 blocks, u32, const void* given) {
    const auto batch = *static_cast<const cuda::Batch<Item>*>(given);
    HostThreadGroup::launch(blocks, plan.row.block_x(), plan.row.block_y(), plan.row.cluster_size(),
                            [&] { cuda::run_row_item<Traits, HostThreadGroup>(f, batch); });
  });
  const F own = f;
  std::fill_n(f.number, layout.numbers, 0);
  queue.add_blocks(0);
  layout.add(queue, own.number, params, plan.grid.blocks);
  queue.flush();
}

// `Item` is void for a launch of its own.
template <class F, class Traits, class Item = void>
void run_pass(const RowCase& given, const cuda::RowPlan& plan, cuda::RowWorkspace& workspace) {
  const RowVariant& variant = plan.variant;
  expect(variant.packs_per_thread == Traits::packs_per_thread &&
             variant.group_threads == Traits::group_threads &&
             variant.checks_last_pack_only == Traits::checks_last_pack_only &&
             variant.stages_outputs == Traits::stages_outputs &&
             variant.quant_groups_in_registers == Traits::quant_groups_in_registers,
         "the variant");
  expect(plan.row.threads * plan.row.groups_per_block <= Traits::launch_bound, "the launch bound");
  const auto* params = static_cast<const cuda::RowParamsOf<F, Traits>*>(workspace.params(plan));
  const F& f = *reinterpret_cast<const F*>(given.slots.data());
  if constexpr (is_same<Item, void>) {
    HostThreadGroup::launch(
        plan.grid.blocks, plan.row.block_x(), plan.row.block_y(), plan.cluster_size(),
        [&] { cuda::run_rows<Traits, HostThreadGroup>(f, *params); }, plan.shared_bytes);
  } else {
    run_as_item<Item, Traits>(f, plan, params, workspace.params_bytes());
  }
}

// `F` and `Traits` are for the GPU's first pass, and `LastF` and `LastTraits` for its second. With
// only one pass they are the same.
template <class F, class Traits, class Item, class LastF, class LastTraits, class CpuF,
          class CpuTraits>
void check_rows(const RowCase& given) {
  std::vector<Buffer> partials;
  const Scratch scratch = [&](i64 bytes) { return partials.emplace_back(bytes).data(); };
  RowSpace on_cpu, on_gpu;
  std::vector<Buffer> wanted = fill<Traits>(given, on_cpu), got = fill<Traits>(given, on_gpu);
  cpu::run(cpu::run_rows<CpuF, CpuTraits>, given.slots.data(), on_cpu, 1, scratch);

  cuda::RowWorkspace workspace(on_gpu, scratch);
  cuda::plan_rows(on_gpu, {given.sm_count, given.max_cluster_size}, [&](const cuda::RowPlan& plan) {
    (plan.variant.loads_reductions ? run_pass<LastF, LastTraits>
                                   : run_pass<F, Traits, Item>)(given, plan, workspace);
  });
  for (const auto& stage : workspace.stages) {
    for (const PartialSums& sums : stage) {
      const auto run = [](const auto& job) {
        HostThreadGroup::launch(job.blocks, cuda::kFinalReductionThreads, 1, 1,
                                [&] { cuda::run_final_reduction<HostThreadGroup>(job); });
      };
      if (sums.rank <= 1) run(cuda::FinalReduction<1>::of(sums));
      else run(cuda::FinalReduction<kMaxRank>::of(sums));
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
