// Launches the tuned shuffle kernels.
#include "../engine/cuda/launch.h"
#include "../engine/cuda/walks.cuh"
#include "planes.cuh"
#include "rows.cuh"

namespace torchops::detail::cuda {
namespace {

template <int Unit, bool Single>
TORCHOPS_KERNEL planes_kernel(TORCHOPS_ARGUMENT PlaneShuffle shuffle) {
  shuffle.step<Unit, Single>(blockIdx.y, blockIdx.x, threadIdx.x);
}

template <class T>
TORCHOPS_KERNEL rows_kernel(TORCHOPS_ARGUMENT RowShuffle shuffle) {
  shuffle.stage(shared_memory(), blockIdx.x, threadIdx.x);
  await_staging();
  shuffle.gather<T>(shared_memory(), blockIdx.x, threadIdx.x);
}

bool shuffle_planes(const Shuffle& s, Stream stream) {
  // A launch counts bytes in 31 bits, and must start on a 16-byte boundary of the targets.
  const i64 fitting = ((1ll << 31) - 1) / s.target_row_bytes();
  const i64 period = RowShuffle::period_of(s.target_row_bytes());
  const i64 rows = fitting >= s.rows ? s.rows : fitting / period * period;
  if (rows == 0) return false;

  for (i64 first = 0; first < s.rows; first += rows) {
    const PlaneShuffle part(s.slice(first, lesser(rows, s.rows - first)));
    part.with_variant([&](auto unit, auto single) {
      start(planes_kernel<unit(), single()>, dim3(part.blocks(), s.targets), 0, stream, {&part});
    });
  }
  return true;
}

bool shuffle_rows(const Shuffle& s, Stream stream) {
  if (!RowShuffle::takes(s)) return false;
  const RowShuffle plan(s);
  with_size(plan.unit, [&](auto tag) {
    start(rows_kernel<typename decltype(tag)::type>, plan.blocks(), plan.shared_bytes, stream,
          {&plan});
  });
  return true;
}

}  // namespace

bool shuffle(const Shuffle& s, Stream stream) {
  return s.plane >= 16 ? shuffle_planes(s, stream) : shuffle_rows(s, stream);
}

}  // namespace torchops::detail::cuda
