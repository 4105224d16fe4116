// The kernel argument that describes the boxes of boxes.cuh.
#pragma once

#include "geometry.h"

namespace torchops::detail::cuda {

// A box has at most 2^14 elements, and so no more dimensions than this.
constexpr int kBoxAxes = 14;

// The loop's edge cuts boxes short along two dimensions at most. The others are `kUncut`.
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
  u32 runs;
  Divider pieces;  // the most in a run: packs of the output, or 16 bytes of an input
  Axis axis[kBoxAxes];
};

// Where the elements of an output's run are staged. With two axes at most, and a period that is no
// shorter than a pack, it is `step` further for each, and `jump` further yet after a period.
struct Gather {
  Divider period;  // elements for each step of the run's last axis
  bool is_listed;
  u32 step, jump;
};

// Boxes that share a run of the output meet at aligned addresses. For that, each also stages the
// start of the next: its halo.
struct Seam {
  u32 cut;         // along which the run goes on; kUncut if there is no halo
  u32 alignment;   // in elements: a power of two, and at least a pack
  u32 elements;    // in a run, without the halo
  Divider pieces;  // packs in a run that starts at a seam
};

// The dimensions of the launch's Nest are: along a run of the output; its axes from run to run; and
// then the grid of boxes, with the two cut dimensions first.
template <int K>
struct Boxing {
  u32 size[2], step[2], extent[2];  // of the cut dimensions; the extent includes a halo
  Side out, in;
  Gather gather;
  Seam seam;
  u32 first_bytes;       // that a run of an input spans, up to the first step of its last axis
  u32 last_offset;       // of a box's last element in shared memory
  u64 span;              // bytes from the start of a staged input to its end
  i64 stride[kBoxAxes];  // of the staged inputs, along the axes of `in`
  u32 region[K];         // in shared memory; 0 for an operand that is not staged
};

// A gap after each KiB spreads elements that lie a power of two apart over the banks.
TORCHOPS_INLINE constexpr u32 spread(u32 offset) { return offset + offset / 1024 * 16; }

}  // namespace torchops::detail::cuda
