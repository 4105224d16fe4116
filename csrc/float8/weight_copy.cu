// Checks a frozen weight against its float8 copy, with a warp for each row. The host cannot do
// that: a CUDA graph or another process writes to a weight without a trace there.
#include "../engine/cuda/launch.h"
#include "../numeric/convert.h"
#include "weight_copy.h"

namespace torchops::detail::cuda {
namespace {

constexpr int kWarp = 32;

template <class T, class Merge>
__device__ T warp_reduce(T x, Merge merge) {
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) x = merge(x, __shfl_xor_sync(~0u, x, lanes));
  return x;
}

// The hash is a bijection, so a change of one word always shows. Any other change is missed with a
// probability of 2^-64.
__device__ u64 checksum(const ulonglong2* words, i64 count, int lane) {
  constexpr u64 step = 0xd1342543de82ef95;
  u64 sum = 0;
#pragma unroll 8
  for (i64 at = lane; at < count; at += kWarp) {
    const ulonglong2 pair = words[at];
    sum += random_key(pair.x + 2 * at * step) + random_key(pair.y + (2 * at + 1) * step);
  }
  return warp_reduce(sum, [](u64 a, u64 b) { return a + b; });
}

// Gives the values of `quantize` with scale_rounding="up". It runs only for a row that has changed.
template <class T>
__device__ f32 quantize_row(const T* row, i64 width, int lane, e4m3fn* data) {
  // Compared as integers, NaN is the largest magnitude.
  i32 largest = 0;
  for (i64 at = lane; at < width; at += kWarp)
    largest = max(largest, bit_cast<i32>(convert<f32>(row[at])) & 0x7fffffff);
  largest = warp_reduce(largest, [](i32 a, i32 b) { return max(a, b); });
  const bool is_finite = largest < 0x7f800000;
  // The largest element is 1.75 * 2^8, so the exponent grows where the mantissa is above 1.75.
  const i32 exponent = max(((is_finite ? largest : 0) + 0x1fffff >> 23) - 8, 1);
  const f32 factor = bit_cast<f32>(254 - exponent << 23);
  for (i64 at = lane; at < width; at += kWarp)
    data[at] = convert<e4m3fn>(is_finite ? convert<f32>(row[at]) * factor : 0.f);
  return is_finite ? bit_cast<f32>(exponent << 23) : NAN;
}

template <class T>
__global__ void refresh_rows(WeightCopy copy) {
  const i64 at = i64(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (at >= copy.rows) return;
  const int lane = threadIdx.x % kWarp;
  const T* const row = static_cast<const T*>(copy.weight) + at * copy.width;
  const u64 known = copy.checksums[at];
  const u64 found = checksum(reinterpret_cast<const ulonglong2*>(row),
                             copy.width * sizeof(T) / sizeof(ulonglong2), lane);
  if (found == known) return;
  e4m3fn* const data = static_cast<e4m3fn*>(copy.data) + at * copy.width;
  const f32 scale = quantize_row(row, copy.width, lane, data);
  if (lane == 0) copy.scales[at] = scale, copy.checksums[at] = found;
}

}  // namespace

void refresh(const WeightCopy& copy, Stream stream) {
  const auto kernel = copy.dtype == DType::f32   ? refresh_rows<f32>
                      : copy.dtype == DType::f16 ? refresh_rows<f16>
                                                 : refresh_rows<bf16>;
  launch_kernel(kernel, ceil_div<i64>(copy.rows, kThreads / kWarp), 0, stream, {&copy});
}

}  // namespace torchops::detail::cuda
