// Launches the generated kernels of one operator call, on the CPU or on CUDA.
#pragma once

#include "device.h"
#include "program.h"

#ifdef TORCHOPS_CUDA
#include "../cast/cast.h"
#include "../engine/cuda/driver.h"
#include "../engine/cuda/partial_sums.cuh"
#include "../engine/cuda/row_workspace.h"
#endif

namespace torchops::detail::ops {

class Launcher {
 public:
  explicit Launcher(at::Device device) : torch_device_(device), device_(device) {}

  // Fills the functor's slots for the launches that follow, with the inputs that are numbers and
  // the program's constants. Returns the next slot, where the caller writes a kernel's arguments.
  u64* set_numbers(const Program& program, TensorList inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& x = inputs[i];
      slots_[i] = 0;
      if (is_number(x)) std::memcpy(&slots_[i], x.const_data_ptr(), x.element_size());
    }
    return std::copy(program.constants.begin(), program.constants.end(), slots_ + inputs.size());
  }

  // Runs one launch, compiling its kernel on first use. An elementwise launch reads only the
  // IterSpace base of `space`.
  void run(Launch& launch, const RowSpace& space) {
    Tensors held;
    const Scratch scratch = [&](i64 bytes) {
      return held.emplace_back(allocate(bytes, 1, at::kByte, torch_device_)).mutable_data_ptr();
    };
    if (device_.is_cuda) return launch_on_cuda(launch, space, scratch);
    if (!launch.uses_row_kernel) {
      void* entry = launch.kernel({}).entry;
      return cpu::run(reinterpret_cast<cpu::Kernel>(entry), slots_, space, launch.cost);
    }
    void* entry = launch.kernel({-1, cpu::variant_for(space)}).entry;
    cpu::run(reinterpret_cast<cpu::RowKernel>(entry), slots_, space, launch.cost, scratch);
  }

  // Runs the GPU's block-quantisation kernel. Returns false, having launched nothing, if that
  // kernel does not support the iteration space.
  bool try_block_quant([[maybe_unused]] Launch& launch,
                       [[maybe_unused]] const cuda::BlockQuantSpace& space) {
#ifdef TORCHOPS_CUDA
    if (const auto plan =
            cuda::BlockQuantLaunch::of(space, cuda::device_info(torch_device_.index()))) {
      const cuda::Grid grid{plan->blocks, 0, dim3(plan->threads, plan->groups_per_block),
                            plan->cluster_size};
      launch_kernel(launch.kernel({torch_device_.index(), plan->variant}), grid,
                    {slots_, &plan->params});
      return true;
    }
#endif
    return false;
  }

 private:
  friend class BatchLauncher;

#ifdef TORCHOPS_CUDA
  void launch_on_cuda(Launch& launch, const RowSpace& space, const Scratch& scratch) const {
    if (!launch.uses_row_kernel) {
      return cuda::plan_variants(space, false, [&](const cuda::Variant& variant, const auto& grid) {
        alignas(8) char strided[cuda::kMaxStridedParamsBytes];
        const void* params = &grid.flat;
        if (variant.strategy != cuda::Strategy::flat)
          grid.write_strided_params(strided, space.count, variant.rank), params = strided;
        launch_kernel(launch.kernel({torch_device_.index(), variant}),
                      {grid.blocks, grid.shared_bytes}, {slots_, params, grid.staging()});
      });
    }
    cuda::RowWorkspace workspace(space, scratch);
    cuda::plan_rows(space, cuda::device_info(torch_device_.index()), [&](const auto& plan) {
      const bool may_buffer = !plan.variant.stages_outputs && !space.in_place &&
                              !plan.variant.saves_reductions && !plan.variant.loads_reductions;
      for (int k = 0; k < space.count && may_buffer; ++k) {
        if (cuda::is_transposed_output(space, k, plan.row))
          return launch_through_buffer(launch, space, k, scratch);
      }
      launch_kernel(launch.kernel({torch_device_.index(), plan.variant}), grid_of(plan),
                    {slots_, workspace.params(plan)});
    });
    for (const auto& stage : workspace.stages) cuda::launch_final_reductions(stage, device_.stream);
  }

  // Writes a transposed output that the row kernel cannot stage to a row-major buffer, and then
  // copies that in tiles.
  void launch_through_buffer(Launch& launch, const RowSpace& space, int k,
                             const Scratch& scratch) const {
    const i64 length = space.length[space.segment[k].loop];
    RowSpace direct(space);
    Operand& buffer = direct.operand[k];
    buffer.address = reinterpret_cast<u64>(scratch(space.rows() * length));
    IterSpace copy;
    for (i64 d = 0, stride = 1; d < space.rank; stride *= copy.size[d++])
      copy.add_dim(d ? space.size[d] : length), buffer.stride[d] = stride;
    launch_on_cuda(launch, direct, scratch);
    std::copy_n(space.operand[k].stride, space.rank,
                copy.add(Role::output, space.operand[k].address, 1).stride);
    std::copy_n(buffer.stride, space.rank, copy.add(Role::input, buffer.address, 1).stride);
    while (copy.count < kCastOperands) copy.add(Role::immediate, 0, 0);
    copy.simplify();
    cuda::cast({DType::u8, DType::u8}, copy, device_.stream);
  }

  static cuda::Grid grid_of(const cuda::RowPlan& plan) {
    return {plan.grid.blocks, plan.shared_bytes, dim3(plan.row.block_x(), plan.row.block_y()),
            plan.cluster_size()};
  }

  void launch_kernel(CompiledKernel& kernel, const cuda::Grid& grid,
                     std::initializer_list<const void*> arguments) const {
    // A CUDA graph may be replayed at any later time, so a reference to a captured kernel is leaked
    // to keep its code loaded.
    if (!kernel.in_graph && device_.is_capturing() && !kernel.in_graph.exchange(true))
      new auto(kernel.owner);
    cuda::launch_generated(kernel.entry, torch_device_.index(), grid, device_.stream, arguments);
  }
#else
  void launch_on_cuda(Launch&, const RowSpace&, const Scratch&) const {}
#endif

  at::Device torch_device_;
  OnDevice device_;
  // These slots are the generated functor: the kernel receives them as its first argument.
  u64 slots_[kMaxSlots];
};

}  // namespace torchops::detail::ops
