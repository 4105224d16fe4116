// Lends torch's thread pool to the CPU kernels. This goes through torch's library: at::parallel_for
// is inline, and would use this compiler's OpenMP runtime, which with clang is a second pool.
#include <torch/csrc/stable/c/shim.h>

#include "../engine/cpu/run.h"

namespace torchops::detail {

void cpu::parallel_for(i64 count, i64 grain, const std::function<void(i64, i64)>& body) {
  const auto* function = &body;
  const auto part = [](int64_t begin, int64_t end, void* context) {
    (**static_cast<decltype(&function)>(context))(begin, end);
  };
  if (torch_parallel_for(0, count, grain, part, &function) != AOTI_TORCH_SUCCESS)
    throw std::bad_alloc();  // all that a kernel can throw
}

}  // namespace torchops::detail
