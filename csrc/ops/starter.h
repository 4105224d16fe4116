// Starts the generated kernels of one call, on either device.
#pragma once

#include "device.h"
#include "program.h"

#ifdef TORCHOPS_CUDA
#include "../engine/cuda/driver.h"
#include "../engine/cuda/partial_sums.cuh"
#endif

namespace torchops::detail::ops {

class Starter {
 public:
  explicit Starter(at::Device device) : place_(device), device_(device) {}

  // Takes the numbers for the launches that follow. Gives the place for a launch's extents.
  u64* set_numbers(const Program& program, TensorList inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& x = inputs[i];
      slots_[i] = 0;
      if (is_number(x)) std::memcpy(&slots_[i], x.const_data_ptr(), x.element_size());
    }
    return std::copy(program.constants.begin(), program.constants.end(), slots_ + inputs.size());
  }

  // Unless the launch walks rows, only the Loop is read.
  void start(Launch& launch, const RowLoop& loop) {
    const Scratch scratch = [&](i64 bytes) {
      return held_.emplace_back(allocate(bytes, 1, at::kByte, place_)).mutable_data_ptr();
    };
    if (device_.is_cuda) return start_on_cuda(launch, loop, scratch);
    if (!launch.walks_rows) {
      void* entry = launch.kernel({}).entry;
      return cpu::run(reinterpret_cast<cpu::Kernel>(entry), slots_, loop, launch.cost);
    }
    void* entry = launch.kernel({-1, cpu::variant_for(loop)}).entry;
    cpu::run(reinterpret_cast<cpu::RowKernel>(entry), slots_, loop, launch.cost, scratch);
  }

  // Returns false, having done nothing, unless the GPU's walk over blocks takes the loop.
  bool try_blocks([[maybe_unused]] Launch& launch, [[maybe_unused]] const cuda::BlockLoop& loop) {
#ifdef TORCHOPS_CUDA
    if (const auto plan = cuda::BlockLaunch::of(loop, cuda::machine(place_.index()))) {
      const cuda::Grid grid{plan->blocks, 0, dim3(plan->threads, plan->teams), plan->parts};
      start(launch.kernel({place_.index(), plan->variant}), grid, {slots_, &plan->geometry});
      return true;
    }
#endif
    return false;
  }

 private:
  friend class BatchStarter;

#ifdef TORCHOPS_CUDA
  void start_on_cuda(Launch& launch, const RowLoop& loop, const Scratch& scratch) const {
    if (!launch.walks_rows) {
      return cuda::plan_variants(loop, false, [&](const cuda::Variant& variant, const auto& grid) {
        alignas(8) char nest[cuda::kMostNestBytes];
        const void* geometry = &grid.flat;
        if (variant.walk != cuda::Walk::flat)
          grid.write_nest(nest, loop.count, variant.rank), geometry = nest;
        start(launch.kernel({place_.index(), variant}), {grid.blocks, grid.shared_bytes},
              {slots_, geometry, grid.staging()});
      });
    }
    cuda::RowMemory memory{scratch};
    cuda::plan_rows(loop, cuda::machine(place_.index()), [&](cuda::RowLaunch& rows) {
      const cuda::Grid grid{rows.blocks, 0, dim3(rows.threads, rows.teams), rows.cluster()};
      start(launch.kernel({place_.index(), rows.variant}), grid, {slots_, rows.geometry(memory)});
    });
    for (const auto& folds : memory.folds) cuda::add_up(folds, device_.stream);
  }

  void start(CompiledKernel& kernel, const cuda::Grid& grid,
             std::initializer_list<const void*> arguments) const {
    // A graph may be replayed at any later time, so its kernels stay loaded for good.
    if (!kernel.in_graph && device_.is_capturing() && !kernel.in_graph.exchange(true))
      new auto(kernel.owner);
    cuda::start_generated(kernel.entry, place_.index(), grid, device_.stream, arguments);
  }
#else
  void start_on_cuda(Launch&, const RowLoop&, const Scratch&) const {}
#endif

  at::Device place_;
  OnDevice device_;
  u64 slots_[kMaxSlots];
  Tensors held_;
};

}  // namespace torchops::detail::ops
