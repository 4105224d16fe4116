// The kernel argument that describes the boxes of boxes.cuh.
#pragma once

#include "params.h"

namespace torchops::detail::cuda {

// A box has at most 2^14 elements, and so no more dimensions than this.
constexpr int kBoxAxes = 14;

// The iteration space's edge cuts boxes short along two dimensions at most. The others are
// `kUncut`.
constexpr u32 kUncut = 2;

// One dimension of a box.
struct Axis {
  Divider extent;
  u32 cut;
  u32 shared;  // the staged inputs' stride in shared memory
};

// A box in the order in which one side, the output or the staged inputs, lies in memory.
struct Side {
  int within, axes;  // the first axes lie within a run, and the rest go from run to run
  u32 runs;          // for each step of the outermost axis
  Divider chunks;    // the most in a run: packs of the output, or 16 bytes of an input
  Axis axis[kBoxAxes];
  // Most boxes have only these two, and a kernel reads them far more cheaply than a listed axis.
  Axis along;      // the last within a run
  Axis outermost;  // from run to run; it is not among the listed ones
};

// Boxes that share a run of the output meet at aligned addresses. For that, each also stages the
// start of the next: its halo.
struct Seam {
  u32 cut;         // along which the run goes on; kUncut if there is no halo
  u32 alignment;   // in elements: a power of two, and at least a pack
  u32 elements;    // in a run, without the halo
  Divider chunks;  // packs in a run that starts at a seam
};

// The dimensions of the launch's StridedParams are: along a run of the output; its outermost axis;
// its other axes from run to run; and then the grid of boxes, with the two cut dimensions first.
template <int K>
struct BoxParams {
  u32 size[2], step[2], extent[2];  // of the cut dimensions; the extent includes a halo
  Side out, in;
  Seam seam;
  Divider period;   // elements in a run of the output, for each step along it
  u32 out_shift;    // the output's elements have 2^out_shift bytes
  u32 first_bytes;  // that a run of an input spans, up to the first step of its last axis
  u32 last_offset;  // of a box's last element in shared memory
  u64 span;         // bytes from the start of a staged input to its end
  u64 box_span;     // and from the start of a box to its end
  i64 outermost_stride;
  i64 stride[kBoxAxes];  // of the staged inputs, along the axes of `in`
  u32 region[K];         // in shared memory; 0 for an operand that is not staged
};

// A gap after each KiB spreads elements that lie a power of two apart over the banks.
TORCHOPS_INLINE u32 pad_for_banks(u32 offset) {
  u32 gaps = offset / 1024;
#if TORCHOPS_ARCH
  asm("" : "+r"(gaps));  // or the compiler makes three instructions of two
#endif
  return offset + gaps * 16;
}

}  // namespace torchops::detail::cuda
