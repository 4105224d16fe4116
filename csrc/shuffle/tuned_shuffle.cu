// Chooses and launches the tuned GPU kernels for a channel shuffle.
#include "../engine/cuda/elementwise.cuh"
#include "../engine/cuda/launch.h"
#include "long_channels.cuh"
#include "short_channels.cuh"

namespace torchops::detail::cuda {
namespace {

template <int Unit, bool Single>
TORCHOPS_KERNEL long_channels_kernel(TORCHOPS_GRID_CONSTANT LongChannelShuffle shuffle) {
  shuffle.run<Unit, Single>(blockIdx.y, blockIdx.x, threadIdx.x);
}

template <class T>
TORCHOPS_KERNEL short_channels_kernel(TORCHOPS_GRID_CONSTANT ShortChannelShuffle shuffle) {
  shuffle.stage(shared_memory(), blockIdx.x, threadIdx.x);
  wait_for_staging();
  shuffle.gather<T>(shared_memory(), blockIdx.x, threadIdx.x);
}

bool shuffle_long_channels(const Shuffle& s, Stream stream) {
  // A launch indexes bytes with 31 bits, so a larger shuffle is split by rows. Each launch must
  // start on a 16-byte boundary of the targets.
  const i64 fitting = ((1ll << 31) - 1) / s.target_row_bytes();
  const i64 period = ShortChannelShuffle::period_of(s.target_row_bytes());
  const i64 rows = fitting >= s.rows ? s.rows : fitting / period * period;
  if (rows == 0) return false;

  for (i64 first = 0; first < s.rows; first += rows) {
    const LongChannelShuffle part(s.slice(first, min_of(rows, s.rows - first)));
    part.with_variant([&](auto unit, auto single) {
      launch_kernel(long_channels_kernel<unit(), single()>, dim3(part.blocks(), s.targets), 0,
                    stream, {&part});
    });
  }
  return true;
}

bool shuffle_short_channels(const Shuffle& s, Stream stream) {
  if (!ShortChannelShuffle::takes(s)) return false;
  const ShortChannelShuffle plan(s);
  with_size(plan.unit, [&](auto tag) {
    launch_kernel(short_channels_kernel<typename decltype(tag)::type>, plan.blocks(),
                  plan.shared_bytes, stream, {&plan});
  });
  return true;
}

}  // namespace

bool shuffle(const Shuffle& s, Stream stream) {
  return s.plane >= 16 ? shuffle_long_channels(s, stream) : shuffle_short_channels(s, stream);
}

}  // namespace torchops::detail::cuda
