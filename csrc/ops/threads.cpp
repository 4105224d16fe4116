// Runs the CPU kernels on torch's intra-op thread pool. It calls torch's C shim because
// at::parallel_for is inline, and would use this compiler's OpenMP runtime, which with clang is a
// second pool.
#include <torch/csrc/stable/c/shim.h>

#include "../engine/cpu/run.h"

namespace torchops::detail {

void cpu::parallel_for(i64 count, i64 grain_size, Part part, void* context) {
  if (torch_parallel_for(0, count, grain_size, part, context) != AOTI_TORCH_SUCCESS)
    throw std::bad_alloc();  // a kernel can throw nothing else
}

}  // namespace torchops::detail
