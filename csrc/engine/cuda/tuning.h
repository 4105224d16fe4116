// The constants that set the GPU kernels' speed, and none of their results. REASONS
#pragma once

#include "../../numeric/base.h"

namespace torchops::detail::cuda {

// Threads in a block, as a power of two.
constexpr int kThreadBits = 8;
constexpr int kThreads = 1 << kThreadBits;

// What a thread moves of the widest operand.
constexpr int kPackBytes = 16;

// A flat walk takes single elements until its stores are aligned to this.
constexpr u64 kLineBytes = 128;

// Elements past which a run that has no flat kernel gives its odd ends launches of their own.
constexpr i64 kSplitEndsAbove = 1 << 20;

// A tile holds at most these elements and bytes of shared memory.
constexpr i64 kTileElements = 8192;
constexpr i64 kTileBytes = 20 << 10;

// Its rows; twice as many for operands of one byte.
constexpr i64 kTileRows = 64;

// Two dimensions with fewer elements than this are not tiled.
constexpr i64 kTileFrom = 256;

// Along a dimension shorter than this, such as the 3 channels of an image, packs do not lie.
constexpr i64 kShortRow = 16;

// Packs that a thread of a batch handles, to spread the cost of finding its loop.
constexpr int kBatchRepeats = 4;

// Bytes of loops in a batch's arguments: the GPU starts on one while the host fills the next.
constexpr int kBatchBytes = 10 << 10;

// Elements past which a strided tensor of a list gets a tuned launch of its own.
constexpr i64 kLaunchAloneAbove = 1 << 21;

// Bytes of a tile of the shuffle of short channels. A small tensor is cut into as many as wanted.
constexpr i64 kShuffleTileMost = 24 << 10;
constexpr i64 kShuffleTileLeast = 4 << 10;
constexpr i64 kShuffleTilesWanted = 512;

}  // namespace torchops::detail::cuda
