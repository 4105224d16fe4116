// Copies between global and shared memory for the kernels that stage their operands there, such as
// the tiled and boxed ones. All the threads of a block copy together.
#pragma once

#include "global_memory.cuh"

namespace torchops::detail::cuda {

// A block may have this much shared memory without opting in to more.
constexpr u32 kMaxSharedBytes = 48 << 10;

// Describes `count` runs of `bytes` adjacent bytes each. They lie `stride` bytes apart in global
// memory, and `pitch` bytes apart in shared memory.
struct Runs {
  u64 address;
  i64 stride;
  // `shared` is an offset in the block's shared memory, whose start is 16-byte aligned.
  u32 shared;
  u32 pitch, count, bytes;
  // In shared memory, `gap` bytes of padding follow every `runs_per_gap` runs.
  u32 gap = 0, runs_per_gap = 1;
};

template <bool ToShared, int Unit>
TORCHOPS_INLINE void copy_unit(u64 address, char* shared) {
#if TORCHOPS_ARCH >= 800
  // cp.async takes no register for the data, so a thread can have its whole share of a tile in
  // flight. wait_for_staging completes the copies.
  if constexpr (ToShared && Unit >= 4) {
    const u32 offset = u32(__cvta_generic_to_shared(shared));
    if constexpr (Unit == 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(offset), "l"(address));
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(offset), "l"(address),
                   "n"(Unit));
  } else
#endif
  {
    auto* staged = reinterpret_cast<Vector<Unit>*>(shared);
    if constexpr (ToShared) *staged = *global_pointer<const Vector<Unit>>(address);
    else *global_pointer<Vector<Unit>>(address) = *staged;
  }
}

// Copies bytes [begin, end) of every run, `Unit` bytes at a time. The threads form a grid: 2^shift
// of them go along a run, and the rows of the grid take different runs.
template <bool ToShared, int Unit>
TORCHOPS_INLINE void copy_range(const Runs& runs, u32 begin, u32 end, char* shared, u32 thread) {
  const u32 units = (end - begin) / Unit;
  if (units == 0) return;
#if TORCHOPS_ARCH
  const u32 shift = min_of(32 - __clz(units - 1), kThreadBits);
#else
  const u32 shift = units == 1 ? 0 : min_of(32 - __builtin_clz(units - 1), kThreadBits);
#endif
  TORCHOPS_UNROLL_BY(1)
  for (u32 unit = thread & ((1 << shift) - 1); unit < units; unit += kThreads) {
    const u32 byte = begin + unit * Unit, step = kThreads >> shift;
    u32 run = thread >> shift;
    u64 address = runs.address + run * runs.stride + byte;
    const i64 advance = step * runs.stride;
    TORCHOPS_UNROLL_BY(2)
    for (; run < runs.count; run += step, address += advance) {
      const u32 offset = runs.shared + byte + run * runs.pitch + run / runs.runs_per_gap * runs.gap;
      copy_unit<ToShared, Unit>(address, shared + offset);
    }
  }
}

// Copies with the widest unit that the alignment allows. Runs that are contiguous in both memories
// are copied as one, in 16-byte units, if both addresses are equally far from a 16-byte boundary.
template <bool ToShared>
TORCHOPS_INLINE void copy_runs(const Runs& runs, char* shared, u32 thread) {
  if (runs.gap == 0 && runs.pitch == runs.bytes && runs.stride == runs.bytes &&
      (runs.address - runs.shared) % 16 == 0) {
    const u32 total = runs.bytes * runs.count;
    const u32 head = min_of(total, -runs.shared % 16), tail = (total - head) % 16;
    shared += runs.shared;
    for (u32 byte = head + 16 * thread; byte < total - tail; byte += 16 * kThreads) {
      copy_unit<ToShared, 16>(runs.address + byte, shared + byte);
    }
    if (thread < head + tail) {
      const u32 byte = thread < head ? thread : total - 1 - (thread - head);
      copy_unit<ToShared, 1>(runs.address + byte, shared + byte);
    }
    return;
  }
  const u32 bits = u32(runs.address) | u32(runs.stride) | runs.shared | runs.pitch;
  u32 done = 0;
  if ((bits | runs.bytes) % 16 == 0)
    return copy_range<ToShared, 16>(runs, 0, runs.bytes, shared, thread);
  if (bits % 4 == 0) copy_range<ToShared, 4>(runs, 0, done = runs.bytes & ~3u, shared, thread);
  if ((bits | runs.bytes) % 2 == 0) copy_range<ToShared, 2>(runs, done, runs.bytes, shared, thread);
  else copy_range<ToShared, 1>(runs, done, runs.bytes, shared, thread);
}

#ifdef __CUDACC__
TORCHOPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char torchops_shared[];
  return torchops_shared;
}

// Waits until every thread's copies to shared memory have landed.
TORCHOPS_DEVICE void wait_for_staging() {
#if TORCHOPS_ARCH >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}
#endif

}  // namespace torchops::detail::cuda
