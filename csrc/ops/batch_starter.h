// Starts the generated kernels of many items on one device, in batches.
#pragma once

#include <list>

#include "../engine/cpu/batch.h"
#include "starter.h"

namespace torchops::detail::ops {

class BatchStarter {
 public:
  explicit BatchStarter(at::Device device) : starter_(device) {}

  // A 0-d input of a batch is a number wherever it lies: the kernel reads it once for each thread.
  static bool is_scalar(const Tensor& x) { return x.dim() == 0; }

  // Loops run in any order, until `flush`. The launch must take all scalars as numbers.
  void add(const Program& program, TensorList inputs, Launch& launch, const Loop& loop) {
    const u64* const end = starter_.set_numbers(program, inputs);
    if (starter_.device_.is_cuda) return add_on_cuda(inputs, end, launch, loop);
    on_cpu_.add(reinterpret_cast<cpu::Kernel>(launch.kernel({}).entry), starter_.slots_,
                end - starter_.slots_, loop, launch.cost);
  }

  void flush() {
    on_cpu_.flush();
    for (Waiting& each : on_cuda_) each.queue.flush();
  }

 private:
  struct Waiting {
    const Launch* launch;
    cuda::BatchVariant variant;
    cuda::Queue queue;
  };

#ifdef TORCHOPS_CUDA
  void add_on_cuda(TensorList inputs, const u64* slots_end, Launch& launch, const Loop& loop) {
    u64* const slots = starter_.slots_;
    Members fetched;
    for (size_t i = 0; i < inputs.size(); ++i) {
      fetched[i] = is_scalar(inputs[i]) && inputs[i].is_cuda();
      if (fetched[i]) slots[i] = reinterpret_cast<u64>(inputs[i].const_data_ptr());
    }
    if (!batch_bytes_) batch_bytes_ = cuda::machine(starter_.place_.index()).batch_bytes();
    cuda::plan_variants(loop, true, [&](const cuda::Variant& of_loop, const cuda::Launch& planned) {
      const cuda::BatchVariant variant{of_loop, fetched, batch_bytes_};
      const cuda::ItemLayout layout{variant.walk, int(inputs.size()), loop.count, variant.rank};
      layout.add(queue_for(launch, variant, layout, slots_end), slots, planned);
    });
  }

  cuda::Queue& queue_for(Launch& launch, const cuda::BatchVariant& variant,
                         const cuda::ItemLayout& layout, const u64* slots_end) {
    for (Waiting& each : on_cuda_) {
      if (each.launch == &launch && each.variant == variant) return each.queue;
    }
    CompiledKernel& kernel = launch.kernel({starter_.place_.index(), variant});
    const std::vector<u64> functor(std::as_const(starter_.slots_), slots_end);
    const auto start = [this, &kernel, functor](u32 blocks, u32 shared_bytes, const void* batch) {
      starter_.start(kernel, {blocks, shared_bytes}, {functor.data(), batch});
    };
    cuda::Queue queue(layout.bytes(), start, variant.batch_bytes);
    return on_cuda_.emplace_back(Waiting{&launch, variant, std::move(queue)}).queue;
  }
#else
  void add_on_cuda(TensorList, const u64*, Launch&, const Loop&) {}
#endif

  Starter starter_;
  cpu::Batch on_cpu_;
  std::list<Waiting> on_cuda_;
  int batch_bytes_ = 0;
};

}  // namespace torchops::detail::ops
