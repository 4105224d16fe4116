// Launches the generated kernels for the items of transform_many that are on one device. Items are
// queued, so that many share a launch.
#pragma once

#include <list>

#include "../engine/cpu/batch.h"
#include "launcher.h"

namespace torchops::detail::ops {

class BatchLauncher {
 public:
  explicit BatchLauncher(at::Device device) : launcher_(device) {}

  // A batch treats every 0-d input as a number, even one on the GPU, whose address then goes in the
  // slot and is read once by each thread.
  static bool is_scalar(const Tensor& x) { return x.dim() == 0; }

  // Queues one item. Items that are added between two calls of `flush` may run in any order.
  // `launch` must have been planned with every 0-d input as a number.
  void add(const Program& program, TensorList inputs, Launch& launch, const IterSpace& space) {
    const u64* const end = launcher_.set_numbers(program, inputs);
    if (launcher_.device_.is_cuda) return add_on_cuda(inputs, end, launch, space);
    on_cpu_.add(reinterpret_cast<cpu::Kernel>(launch.kernel({}).entry), launcher_.slots_,
                end - launcher_.slots_, space, launch.cost);
  }

  void flush() {
    on_cpu_.flush();
    for (Pending& each : on_cuda_) each.queue.flush();
  }

 private:
  // The items that wait for one compiled CUDA kernel.
  struct Pending {
    const Launch* launch;
    cuda::BatchVariant variant;
    cuda::Queue queue;
  };

#ifdef TORCHOPS_CUDA
  void add_on_cuda(TensorList inputs, const u64* slots_end, Launch& launch,
                   const IterSpace& space) {
    u64* const slots = launcher_.slots_;
    IndexSet indirect;
    for (size_t i = 0; i < inputs.size(); ++i) {
      indirect[i] = is_scalar(inputs[i]) && inputs[i].is_cuda();
      if (indirect[i]) slots[i] = reinterpret_cast<u64>(inputs[i].const_data_ptr());
    }
    if (!batch_bytes_)
      batch_bytes_ = cuda::device_info(launcher_.torch_device_.index()).batch_bytes();
    cuda::plan_variants(space, true,
                        [&](const cuda::Variant& of_space, const cuda::ElementwiseLaunch& planned) {
                          const cuda::BatchVariant variant{of_space, indirect, batch_bytes_};
                          const cuda::ItemLayout layout{variant.strategy, int(inputs.size()),
                                                        space.count, variant.rank};
                          layout.add(queue_for(launch, variant, layout, slots_end), slots, planned);
                        });
  }

  cuda::Queue& queue_for(Launch& launch, const cuda::BatchVariant& variant,
                         const cuda::ItemLayout& layout, const u64* slots_end) {
    for (Pending& each : on_cuda_) {
      if (each.launch == &launch && each.variant == variant) return each.queue;
    }
    CompiledKernel& kernel = launch.kernel({launcher_.torch_device_.index(), variant});
    const std::vector<u64> functor(std::as_const(launcher_.slots_), slots_end);
    const auto launch_batch = [this, &kernel, functor](u32 blocks, u32 shared_bytes,
                                                       const void* batch) {
      launcher_.launch_kernel(kernel, {blocks, shared_bytes}, {functor.data(), batch});
    };
    cuda::Queue queue(layout.bytes(), launch_batch, variant.batch_bytes);
    return on_cuda_.emplace_back(Pending{&launch, variant, std::move(queue)}).queue;
  }
#else
  void add_on_cuda(TensorList, const u64*, Launch&, const IterSpace&) {}
#endif

  Launcher launcher_;
  cpu::Batch on_cpu_;
  std::list<Pending> on_cuda_;
  int batch_bytes_ = 0;
};

}  // namespace torchops::detail::ops
