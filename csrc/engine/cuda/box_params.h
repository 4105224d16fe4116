// The boxed kernel's parameters, which box_plan.h fills in. boxes.cuh explains boxes and runs.
#pragma once

#include "params.h"

namespace torchops::detail::cuda {

// A box has at most 2^14 elements, and so no more dimensions than this.
constexpr int kBoxAxes = 14;

// The edge of the iteration space cuts boxes short along at most two dimensions, the *cut*
// dimensions 0 and 1. Every other axis is marked kUncut.
constexpr u32 kUncut = 2;

// One dimension of a box.
struct Axis {
  Divider extent;
  u32 cut;     // This is 0 or 1 for a cut dimension, and otherwise kUncut.
  u32 shared;  // The staged inputs have this stride in shared memory.
};

// A box's axes, in the order in which one side lies in memory: the output, or the staged inputs.
struct Side {
  // The first `within` of the `axes` lie within a run, and the rest lead from run to run.
  int within, axes;
  u32 runs;        // Each step of the outermost axis has this many runs.
  Divider chunks;  // A run has at most this many packs (output) or 16-byte chunks (input).
  Axis axis[kBoxAxes];
  // Most boxes have only the next two axes, which are far cheaper to read than listed ones.
  Axis along;      // This copies the last axis within a run.
  Axis outermost;  // This is the last axis from run to run, and is not listed in `axis`.
};

// Where a run of the output continues from one box into the next, the two meet at an aligned
// address, the *seam*. To reach it, each box also stages the start of the next: its *halo*.
struct Seam {
  u32 cut;         // The run continues along this cut dimension; kUncut means no halo.
  u32 alignment;   // This is in elements: a power of two, and at least a pack.
  u32 elements;    // A run has this many elements, without the halo.
  Divider chunks;  // A run that starts at a seam has this many packs.
};

// The boxed kernel also takes a StridedParams, whose dimensions are, in order: along a run of the
// output; the output's outermost axis; its other axes from run to run; and the grid of boxes, with
// the two cut dimensions first.
template <int K>
struct BoxParams {
  // For each cut dimension, these are the iteration space's size, the distance from one box to the
  // next, and a box's extent with its halo.
  u32 size[2], step[2], extent[2];
  Side out, in;
  Seam seam;
  Divider period;   // An output run has this many elements for each step of `out.along`.
  u32 out_shift;    // The output's elements have 2^out_shift bytes.
  u32 first_bytes;  // An input run spans this many bytes if `in.along` has only one step.
  u32 last_offset;  // A box's last element has this offset in shared memory.
  u64 span;         // A staged input spans this many bytes.
  u64 box_span;     // One box of it spans this many.
  // These are the staged inputs' strides in global memory, along `in.outermost` and `in.axis`.
  i64 outermost_stride;
  i64 stride[kBoxAxes];
  // Each operand's region starts at this offset in shared memory, or 0 if it is not staged.
  u32 region[K];
};

// Maps an offset in shared memory to one with 16 bytes of padding after each KiB. That spreads
// elements that lie a power of two apart over the banks.
TORCHOPS_INLINE u32 pad_for_banks(u32 offset) {
  u32 gaps = offset / 1024;
#if TORCHOPS_ARCH
  asm("" : "+r"(gaps));  // Otherwise the compiler uses three instructions instead of two.
#endif
  return offset + gaps * 16;
}

}  // namespace torchops::detail::cuda
