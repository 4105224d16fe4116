// Launches the generated kernels for the items of transform_many that are on one device. Items are
// queued, so that many share a launch.
#pragma once

#include <list>

#include "../engine/cpu/batch.h"
#include "launcher.h"

namespace torchops::detail::ops {

// The items that wait at one time hold about this many bytes of buffers, and as many of partial
// sums, unless a single item needs more.
constexpr i64 kMaxQueuedBytes = 16 << 20;

class BatchLauncher {
 public:
  explicit BatchLauncher(at::Device device) : launcher_(device) {}

  // An elementwise program's batch treats every 0-d input as a number, even one on the GPU, whose
  // address then goes in the slot and is read once by each thread.
  static bool is_scalar(const Tensor& x) { return x.dim() == 0; }

  // Queues one launch of one item, with `arguments` in its functor's last slots. Launches that are
  // added between two calls of `flush` may run in any order. With `repeats`, the space is the last
  // call's but for its addresses, which are aligned alike.
  void add(const Program& program, TensorList inputs, at::IntArrayRef arguments, Launch& launch,
           const RowSpace& space, bool repeats) {
    u64* const next = launcher_.set_numbers(program, inputs);
    slots_ = {launcher_.slots_, std::copy(arguments.begin(), arguments.end(), next)};
    // All items have the program's constants, but arguments come after those.
    own_slots_ = arguments.empty() ? inputs.size() : slots_.size();
    if (launcher_.device_.is_cuda)
      return launch.uses_row_kernel ? add_rows(launch, space, repeats)
                                    : add_elements(program, inputs, launch, space);
    // The CPU's row kernel shares each item among the threads, unless it is too small for that.
    if (launch.uses_row_kernel) return launcher_.run(launch, space);
    on_cpu_.add(reinterpret_cast<cpu::Kernel>(launch.kernel({}).entry), slots_.data(),
                slots_.size(), space, launch.cost);
  }

  void flush() {
    on_cpu_.flush();
    flush_cuda();
  }

 private:
#ifdef TORCHOPS_CUDA
  // The items that wait for one compiled CUDA kernel, with one size of block and of cluster.
  struct Pending {
    const Launch* launch;
    AnyVariant variant;
    std::array<u32, 3> threads_and_cluster;
    cuda::Queue queue;
  };

  struct Pass {
    cuda::RowPlan plan;
    cuda::Queue* queue = nullptr;
  };

  // Partial sums are cut from chunks of at least this size, as each allocation takes 1 us.
  static constexpr i64 kScratchChunkBytes = 1 << 20, kScratchAlignment = 256;

  cuda::DeviceInfo device_info() {
    if (!device_info_) device_info_ = cuda::device_info(launcher_.torch_device_.index());
    return *device_info_;
  }

  void add_elements(const Program& program, TensorList inputs, Launch& launch,
                    const IterSpace& space) {
    IndexSet indirect;
    // A plan loads a 0-d tensor on the GPU as it does any other operand.
    for (size_t i = 0; i < inputs.size() && program.is_elementwise; ++i) {
      indirect[i] = is_scalar(inputs[i]) && inputs[i].is_cuda();
      if (indirect[i]) launcher_.slots_[i] = reinterpret_cast<u64>(inputs[i].const_data_ptr());
    }
    cuda::plan_variants(space, true, [&](const cuda::Variant& of_space, const auto& planned) {
      const cuda::BatchVariant variant{of_space, indirect, device_info().batch_bytes()};
      const cuda::ItemLayout layout{variant.strategy, own_slots_, space.count, variant.rank};
      layout.add(queue_for(launch, variant, {}, layout.bytes()), slots_.data(), planned);
    });
  }

  void add_rows(Launch& launch, const RowSpace& space, bool repeats) {
    const cuda::DeviceInfo device = device_info();
    if (!repeats) {
      passes_.clear();
      cuda::plan_rows(space, device, [&](const cuda::RowPlan& plan) { passes_.push_back({plan}); });
    }
    const Scratch scratch = [this](i64 bytes) { return take_scratch(bytes); };
    cuda::RowWorkspace workspace(space, scratch);
    for (auto& [plan, queue] : passes_) {
      const cuda::Grid grid = Launcher::grid_of(plan);
      const void* const params = workspace.params(plan);
      if (!cuda::suits_batch(plan)) {
        launcher_.launch_kernel(launch.kernel({launcher_.torch_device_.index(), plan.variant}),
                                grid, {slots_.data(), params});
        continue;
      }
      const cuda::RowItemLayout layout{own_slots_, workspace.params_bytes()};
      if (!queue) {
        const cuda::RowBatchVariant variant{plan.variant, device.row_batch_bytes()};
        queue = &queue_for(launch, variant, grid, layout.bytes());
      }
      layout.add(*queue, slots_.data(), params, grid.blocks);
    }
    for (int stage = 0; stage < 2; ++stage) {
      const auto& sums = workspace.stages[stage];
      stages_[stage].insert(stages_[stage].end(), sums.begin(), sums.end());
    }
    if (scratch_bytes_ > kMaxQueuedBytes) flush_cuda();
  }

  template <class Variant>
  cuda::Queue& queue_for(Launch& launch, const Variant& variant, const cuda::Grid& grid,
                         int entry_bytes) {
    const std::array<u32, 3> shape{grid.threads.x, grid.threads.y, grid.cluster};
    for (Pending& each : on_cuda_) {
      const Variant* const known = std::get_if<Variant>(&each.variant);
      if (each.launch == &launch && each.threads_and_cluster == shape && known && *known == variant)
        return each.queue;
    }
    CompiledKernel& kernel = launch.kernel({launcher_.torch_device_.index(), variant});
    const auto launch_batch = [this, &kernel, grid, functor = slots_.vec()](
                                  u32 blocks, u32 shared_bytes, const void* batch) {
      launcher_.launch_kernel(kernel, {blocks, shared_bytes, grid.threads, grid.cluster},
                              {functor.data(), batch});
    };
    cuda::Queue queue(entry_bytes, launch_batch, variant.batch_bytes);
    return on_cuda_.emplace_back(Pending{&launch, variant, shape, std::move(queue)}).queue;
  }

  void* take_scratch(i64 bytes) {
    bytes = round_up(bytes, kScratchAlignment);
    if (scratch_.empty() || scratch_left_ < bytes) {
      scratch_bytes_ += scratch_left_ = std::max(bytes, kScratchChunkBytes);
      scratch_.push_back(allocate(scratch_left_, 1, at::kByte, launcher_.torch_device_));
    }
    return static_cast<char*>(scratch_.back().mutable_data_ptr()) + (scratch_left_ -= bytes);
  }

  void flush_cuda() {
    for (Pending& each : on_cuda_) each.queue.flush();
    for (auto& stage : stages_)
      cuda::launch_final_reductions(stage, launcher_.device_.stream), stage.clear();
    scratch_.clear(), scratch_bytes_ = 0;
  }

  std::list<Pending> on_cuda_;
  c10::SmallVector<Pass, 2> passes_;  // These are of the last launch of the row kernel.
  std::optional<cuda::DeviceInfo> device_info_;
  // These final reductions wait for the queued items, whose partial sums are in `scratch_`.
  std::vector<PartialSums> stages_[2];
  Tensors scratch_;
  i64 scratch_bytes_ = 0, scratch_left_ = 0;  // The last chunk's first `scratch_left_` are free.
#else
  void add_elements(const Program&, TensorList, Launch&, const IterSpace&) {}
  void add_rows(Launch&, const RowSpace&, bool) {}
  void flush_cuda() {}
#endif

  Launcher launcher_;
  cpu::Batch on_cpu_;
  // This is the functor of the launch that is being added. Its batch entry holds its first
  // `own_slots_` slots.
  c10::ArrayRef<u64> slots_;
  int own_slots_ = 0;
};

}  // namespace torchops::detail::ops
